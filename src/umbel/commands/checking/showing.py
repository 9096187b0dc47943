"""Show what a check found, as text or as JSON."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta

from umbel.commands.checking.check import Check
from umbel.groups import ScoredGroup
from umbel.monitoring.console import episode_lines
from umbel.monitoring.episodes import episode_metrics
from umbel.monitoring.metrics import (
    are_examples,
    group_line,
    group_metrics,
    mean_score,
    scores_of,
    truncated_share,
    zero_variance_share,
)
from umbel.monitoring.verdict import format_score
from umbel.objective.advantages import has_zero_variance, spread
from umbel.system.terminal import ConsolePrinter, counted, one_line


def show_check(printer: ConsolePrinter, found: Check) -> None:
    group = max(found.groups, key=lambda group: spread(group.scores))
    printer.say(found.model)
    printer.say(
        f"\nA prompt, as the model sees it ({counted(len(group.prompt.ids), 'token')})", "bold"
    )
    printer.say(group.prompt.text, "cyan")
    if found.images:
        printer.say(found.images)
    if are_examples(found.groups):
        _show_target(printer, found.groups)
    else:
        _show_group(printer, group)
        _show_episode(printer, group)
        _show_signal(printer, found)
    _show_cost(printer, found)
    printer.say(f"\nVerdict: {found.verdict}", "bold")
    for problem in found.problems:
        printer.say(f"- {problem.seen}\n  {problem.fix}", "yellow")


def _show_target(printer: ConsolePrinter, groups: Sequence[ScoredGroup]) -> None:
    target, means = groups[0].completions[0], group_metrics(groups)
    printer.say(
        f"\nIts target ({len(target.sampled_ids)} of {len(target.ids)} tokens train)", "bold"
    )
    printer.say(target.text)
    printer.say(f"\nIn {counted(len(groups), 'example')}", "bold")
    printer.say(
        "  trained tokens {length:.0f} each, cut-off targets {truncated:.0%}".format_map(means)
    )


def _show_group(printer: ConsolePrinter, group: ScoredGroup) -> None:
    columns = [("score", group.scores), *group.rewards.items()]
    widths = [max(7, len(name)) for name, _ in columns]

    def row(cells: list[str]) -> str:
        return "".join(f"  {cell:>{width}}" for cell, width in zip(cells, widths, strict=True))

    printer.say("\nIts group", "bold")
    printer.say(heading := row([name for name, _ in columns]), "dim")
    for index, completion in enumerate(group.completions):
        text = one_line(completion.text, printer.room(len(heading) + 8))
        cut = " (cut)" * completion.truncated
        printer.say(f"{row([format_score(scores[index]) for _, scores in columns])}  {text}{cut}")


def _show_episode(printer: ConsolePrinter, group: ScoredGroup) -> None:
    scores = [-math.inf if score is None else score for score in group.scores]
    if transcript := group.completions[scores.index(max(scores))].transcript:
        printer.say("\nIts best episode", "bold")
        for line in episode_lines(transcript, printer.room(4)):
            printer.say(f"  {line}")


def _show_signal(printer: ConsolePrinter, found: Check) -> None:
    groups = found.groups
    printer.say(f"\nIn {counted(len(groups), 'group')}", "bold")
    equal, truncated = zero_variance_share(groups), truncated_share(groups)
    printer.say(f"  zero-variance groups {equal:.0%}, cut-off completions {truncated:.0%}")
    if means := episode_metrics(groups):
        printer.say(
            "  an episode has {turns:.1f} turns and {tool_calls:.1f} tool calls, of which "
            "{tool_failures:.1f} fail".format_map(means)
        )
    for name in groups[0].rewards:
        varied = sum(not has_zero_variance(group.rewards[name]) for group in groups)
        mean = format_score(mean_score(scores_of(groups, name)))
        printer.say(f"  {name}: mean {mean}, differs within {varied} of them")
    for gold in found.golds:
        printer.say(f"  {gold.reward}: the gold answer itself scores {format_score(gold.score)}")
    if found.tricks:
        printer.say("\nReward hacking: cheap tricks, against the model's real answers", "bold")
    for trick in found.tricks:
        score, real = format_score(trick.score), format_score(trick.real)
        against = f"{score:>7} against {real}{'  WINS' * trick.wins}"
        printer.say(f"  {trick.name:<18}{against}", "yellow" if trick.wins else None)


def _show_cost(printer: ConsolePrinter, found: Check) -> None:
    cost = found.cost
    parts = f"{counted(cost.steps, 'step')} of {cost.step_seconds:.3g} s"
    if cost.evaluations:
        parts += f", {counted(cost.evaluations, 'evaluation')} of {cost.evaluation_seconds:.3g} s"
    printer.say("\nEstimate, at today's completion lengths", "bold")
    printer.say(
        f"  time         {timedelta(seconds=round(cost.seconds))} ({parts})\n"
        f"  peak memory  {cost.peak_bytes / 1e9:.1f} GB of {cost.available_bytes / 1e9:.1f}\n"
        f"  judge calls  {cost.judge_calls:,}"
    )


def as_dict(found: Check) -> dict[str, object]:
    return {
        "verdict": found.verdict,
        "problems": [problem._asdict() for problem in found.problems],
        "flat_groups": None if are_examples(found.groups) else zero_variance_share(found.groups),
        "truncated": truncated_share(found.groups),
        **episode_metrics(found.groups),
        "tricks": list(map(asdict, found.tricks)),
        "gold": list(map(asdict, found.golds)),
        "cost": asdict(found.cost),
        "prompt": found.groups[0].prompt.text,
        "groups": list(map(group_line, found.groups)),
    }
