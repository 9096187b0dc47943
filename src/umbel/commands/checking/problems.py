"""What a trial's groups, tricks and cost show to be wrong, each with its fix."""

import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from umbel.commands.checking.cost import Cost
from umbel.commands.checking.gold import GoldProbe
from umbel.commands.checking.reward_hacking import HackProbe
from umbel.config import Config
from umbel.data.conversations import as_messages
from umbel.data.targets import answer_column
from umbel.errors import brief, either
from umbel.groups import ScoredGroup
from umbel.monitoring.diagnosis import advice
from umbel.monitoring.diagnosis.termination import Termination
from umbel.monitoring.metrics import (
    pass_rate,
    scored_by,
    scores_of,
    truncated_share,
    zero_variance_share,
)
from umbel.rewards.scoring import Scorer


class Problem(NamedTuple):
    seen: str
    fix: str
    fatal: bool = False


def signal_problems(
    config: Config,
    groups: Sequence[ScoredGroup],
    scorer: Scorer,
    golds: Sequence[GoldProbe],
    indifferent: Sequence[str],
) -> Iterator[Problem]:
    """`indifferent` are the rewards that gave every trick what they gave the real answers."""
    by_reward = {gold.reward: gold for gold in golds}
    explained = [
        _no_signal(
            config, name, scored_by(groups, name), scorer, by_reward.get(name), name in indifferent
        )
        for name, weight in scorer.weights.items()
        if weight and zero_variance_share(groups, name) == 1
    ]
    share, sampling = zero_variance_share(groups), config.sampling
    nearly = [] if config.offline else [*_nearly_saturated(config, groups, scorer)]
    if share == 1:
        more = f"If a good answer is only rare, --groups {max(32, 4 * len(groups))} may find one."
        fix = more if any(may_be_rare for _, may_be_rare in explained) else "The cause follows."
        if not explained:
            fix = "Give each group in data.train scores that differ."
            fix = fix if config.offline else "Change the weights in rewards, which leave no signal."
        seen = f"All {len(groups)} groups have equal scores, so there is no signal."
        yield Problem(seen, fix, fatal=True)
    elif share >= 0.75 and config.offline:
        seen = f"{share:.0%} of the groups have equal scores, and teach nothing."
        yield Problem(seen, "Leave such groups out of data.train.")
    elif share >= 0.75 and not nearly:
        enough = round(sampling.prompts / (1 - share))  # prompts that would fill a step
        if not sampling.replace_flat or sampling.most_prompts < enough:
            keys = ["sampling.replace_flat = true"] * (not sampling.replace_flat)
            keys += [f"sampling.max_prompts = {enough}"] * (sampling.most_prompts < enough)
            yield Problem(
                f"{share:.0%} of the groups have equal scores, and teach nothing.",
                either("raise sampling.group_size", f"set {' and '.join(keys)}"),
            )
    yield from (problem for problem, _ in explained)
    yield from nearly
    if config.trains_on_samples and zero_variance_share(groups, scorer.main) >= 0.75:
        yield from _warm_start(scored_by(groups, scorer.main), scorer, by_reward.get(scorer.main))


def example_problems(groups: Sequence[ScoredGroup]) -> Iterator[Problem]:
    if (share := truncated_share(groups)) >= 0.25:
        seen = f"{share:.0%} of the targets are cut off, and do not teach the model to stop."
        yield Problem(seen, "Raise data.max_sequence_tokens.")


def _warm_start(
    groups: Sequence[ScoredGroup], scorer: Scorer, gold: GoldProbe | None
) -> Iterator[Problem]:
    """Where the model never succeeds, and the rows show how to."""
    column = gold.column if gold else answer_column(groups[0].prompt.row)
    if column and not pass_rate(groups, scorer):
        prompt = groups[0].prompt
        is_turn = column == "answer" and any(map(as_messages, prompt.row.values()))
        target = "" if is_turn else f" {shlex.quote(f'data.target={{{column}}}')}"
        yield Problem(
            "No completion passes, but the rows hold answers.",
            f"Begin with a supervised warm start: train with objective.algorithm=sft{target}, in "
            "the form that the reward wants. Then set model to that run's folder.",
        )


def _nearly_saturated(
    config: Config, groups: Sequence[ScoredGroup], scorer: Scorer
) -> Iterator[Problem]:
    passed = pass_rate(scored_by(groups, scorer.main), scorer) or 0
    if 0.7 <= zero_variance_share(groups, scorer.main) < 1 and passed >= 0.9:
        seen = f"reward {scorer.main!r} is already saturated: {passed:.0%} of completions pass."
        yield Problem(seen, advice.saturated_fix(config))


def _no_signal(
    config: Config,
    name: str,
    groups: Sequence[ScoredGroup],
    scorer: Scorer,
    gold: GoldProbe | None,
    is_indifferent: bool,
) -> tuple[Problem, bool]:
    """Why a reward has zero variance in every group, and whether more groups might change that."""
    opening = f"reward {name!r} gives no signal."
    levels = set(scores_of(groups, name))
    if gold and not gold.earns and len(levels) < 2:
        earned = "is not scored" if gold.score is None else "earns nothing"
        return Problem(
            f"{opening} The gold answer itself {earned}: {brief(gold.written)}, from the column "
            f"{gold.column!r}, was tried bare, boxed and in tags.",
            f"Check how the reward compares them: it gets the column as {gold.value}, and "
            "the completion as text. If it wants another form, show that in data.prompt.",
        ), False
    if gold and gold.earns:
        return Problem(
            f"{opening} The gold answer earns {gold.score:g} as {brief(gold.written)}, so the task "
            "is too hard, or the model does not write that form.",
            advice.never_earned_fix(groups),
        ), True
    if is_indifferent and (len(levels) > 1 or max(levels, default=0) > 0):
        unless = "" if len(levels) > 1 else ", unless it is a guard that nothing has broken"
        return Problem(
            f"{opening} It depends only on the prompt{unless}: an empty answer, and another "
            "prompt's, score what the real ones do.",
            advice.prompt_only_fix(config),
        ), False
    if name == scorer.main and pass_rate(groups, scorer) == 1:
        seen = f"reward {name!r} is already saturated: every completion passes."
        return Problem(seen, advice.saturated_fix(config)), False
    cause, fix = advice.why_zero_variance(config, name, groups)
    return Problem(f"{opening} {cause}", fix), bool(levels)


def termination_problems(
    config: Config, groups: Sequence[ScoredGroup], termination: Termination
) -> Iterator[Problem]:
    cut = truncated_share(groups)
    masked, overrun = config.objective.mask_truncated, termination.overrun(groups)
    if cut >= 0.5:
        yield Problem(
            f"{cut:.0%} of the completions are cut off{', and masked' * masked}"
            + (f": {overrun.seen}." if overrun else "."),
            overrun.fix if overrun else termination.truncation_fix(groups),
            fatal=masked and cut == 1,
        )
    elif overrun:
        yield Problem(f"In {overrun.share:.0%} of the completions {overrun.seen}.", overrun.fix)


def hacking_problems(tricks: Sequence[HackProbe], scorer: Scorer) -> Iterator[Problem]:
    has_rivals = sum(map(bool, scorer.weights.values())) > 1
    for trick in (trick for trick in tricks if trick.wins):
        yield Problem(
            f"A cheap trick, {trick.name}, beats the model's real answers: {trick.score:.3g} "
            f"against {trick.real:.3g}. Training may find it.",
            either(
                f"change reward {trick.paid_by!r} so that it does not pay for this",
                has_rivals and "bring its weight nearer to 0",
            ),
        )


def memory_problems(config: Config, cost: Cost, fullest: str) -> Iterator[Problem]:
    """`fullest` is when most was held: in "loading", "sampling" or "updating"."""
    if cost.peak_bytes > cost.available_bytes:
        adapted, memory = config.trains_adapter, config.memory
        can_quantize = config.lora and isinstance(config.model.path, str)
        yield Problem(
            f"It needs about {cost.peak_bytes / 1e9:.1f} GB of {cost.available_bytes / 1e9:.1f}.",
            either(
                not adapted and "add [lora]",
                can_quantize and not config.model.quantize and 'set model.quantize = "4bit"',
                not adapted
                and config.optimizer.name == "adamw"
                and 'set optimizer.name = "adamw_8bit"',
                fullest == "updating"
                and memory.gradient_checkpointing is not True
                and "set memory.gradient_checkpointing = true",
                fullest == "updating" and "lower memory.pack_tokens",
                fullest == "sampling" and "lower memory.sampling_rows",
                "use a smaller model",
            ),
            fatal=True,
        )
