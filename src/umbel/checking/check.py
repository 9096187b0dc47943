"""Sample a few groups, train nothing, and decide whether the run is worth starting."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from umbel.checking.cost import Cost, estimate_cost
from umbel.checking.tricks import Trick, try_tricks
from umbel.config import Config
from umbel.distributed.world import World
from umbel.groups import ScoredGroup
from umbel.inputs import TrainingInputs
from umbel.monitoring.diagnosis.signal import why_flat
from umbel.objective.advantages import is_flat, scored
from umbel.parts import Parts, assembled
from umbel.rewards.arguments import TrainerState
from umbel.rewards.scoring import Scorer
from umbel.sampling.routing import sampling_rows
from umbel.sampling.source import OnlineSource

_FEWEST_GROUPS = 4


class Problem(NamedTuple):
    seen: str
    fix: str
    fatal: bool = False


@dataclass(frozen=True)
class Check:
    model: str
    groups: Sequence[ScoredGroup]
    flat_groups: float
    truncated: float
    tricks: Sequence[Trick]
    cost: Cost
    problems: Sequence[Problem]

    @property
    def verdict(self) -> str:
        if any(problem.fatal for problem in self.problems):
            return "Not ready to train."
        if self.problems:
            return "It can learn, but look at what follows first."
        tried = ", and no cheap trick beats the model" if self.tricks else ""
        return f"Ready to train: there is a signal{tried}."


def check(config: Config, count: int | None, warn: Callable[[str], None]) -> Check:
    """`count` is the number of groups. By default a step's, but at least four."""
    inputs = TrainingInputs(config, datetime.now().astimezone(), warn)
    config = inputs.resolved
    scorer, state = inputs.scorer, TrainerState(0, inputs.steps, 0.0)
    with (
        closing(scorer),
        tempfile.TemporaryDirectory() as folder,
        assembled(config, inputs, World(warn), Path(folder), "check") as parts,
    ):
        start = time.perf_counter()
        groups = _draw(config, inputs, parts, count, state)
        seconds = time.perf_counter() - start
        flat = fmean(is_flat(group.scores) for group in groups)
        cost = estimate_cost(config, inputs, parts, groups, seconds, flat)
        most = config.sampling.max_tokens
        tricks = [] if config.offline else try_tricks(groups, scorer, state, inputs.tokenizer, most)
        truncated = fmean(each.truncated for group in groups for each in group.completions)
        problems = [
            *_signal_problems(groups, scorer, flat),
            *_other_problems(config, truncated, tricks, cost),
        ]
        return Check(parts.summary, groups, flat, truncated, tricks, cost, problems)


def _draw(
    config: Config, inputs: TrainingInputs, parts: Parts, count: int | None, state: TrainerState
) -> list[ScoredGroup]:
    """As many at a time as a step would, so that it takes as long."""
    sampling = config.sampling
    if not isinstance(parts.source, OnlineSource):
        return list(map(inputs.reader.group, inputs.prompts.take(count or 64)))
    rows = sampling_rows(config.memory, parts.weights.device)
    at_once = min(sampling.prompts, max(1, rows // sampling.group_size))
    count = count or at_once * -(-_FEWEST_GROUPS // at_once)
    groups: list[ScoredGroup] = []
    while missing := count - len(groups):
        groups += parts.source.sample(min(at_once, missing), len(groups), state).groups
    return groups


def _signal_problems(
    groups: Sequence[ScoredGroup], scorer: Scorer, flat: float
) -> Iterator[Problem]:
    if flat == 1:
        yield Problem(
            f"All {len(groups)} groups have equal scores, so there is no signal.",
            "If a good answer is only rare, --groups 32 may find one.",
            fatal=True,
        )
    elif flat >= 0.75:
        yield Problem(
            f"{flat:.0%} of the groups have equal scores, and teach nothing.",
            "Raise sampling.group_size, or set sampling.replace_flat."
            if scorer.weights
            else "Leave such groups out of data.train.",
        )
    for name in (name for name, weight in scorer.weights.items() if weight):
        if not all(is_flat(group.rewards[name]) for group in groups):
            continue
        passed = [value for group in groups for value in scorer.passes(group)]
        if name == scorer.main and passed and all(passed):
            seen = f"reward {name!r} is already saturated: every completion passes."
            yield Problem(seen, "Put harder rows in data.train, or make the reward stricter.")
        else:
            cause, fix = why_flat([s for group in groups for s in scored(group.rewards[name])])
            yield Problem(f"reward {name!r} gives no signal. {cause}", fix)


def _other_problems(
    config: Config, truncated: float, tricks: Sequence[Trick], cost: Cost
) -> Iterator[Problem]:
    if truncated >= 0.5 and not config.offline:
        masked = config.objective.mask_truncated
        yield Problem(
            f"{truncated:.0%} of the completions are cut off{', and masked' * masked}.",
            f"Raise sampling.max_tokens over {config.sampling.max_tokens}, or set sampling.stop.",
            fatal=masked and truncated == 1,
        )
    for trick in (trick for trick in tricks if trick.wins):
        yield Problem(
            f"A cheap trick, {trick.name}, beats the model's real answers: {trick.score:.3g} "
            f"against {trick.real:.3g}. Training may find it.",
            f"Change reward {trick.paid_by!r}, which pays for it, or lower its weight.",
        )
    if cost.peak_bytes > cost.available_bytes:
        yield Problem(
            f"It needs about {cost.peak_bytes / 1e9:.1f} GB of {cost.available_bytes / 1e9:.1f}.",
            'Add [lora], set optimizer.name = "adamw_8bit", or lower memory.pack_tokens and '
            "memory.replay_gigabytes.",
            fatal=True,
        )
