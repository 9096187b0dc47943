"""Say in words whether a run has learned."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from umbel.monitoring.history import History
from umbel.store.logs import Line, is_evaluation


class Verdict(NamedTuple):
    outcome: Literal["better", "worse", "unclear"]
    text: str


def verdict(lines: Sequence[Line], since: int = 1) -> Verdict:
    """Did the run learn? `lines` are its metrics. Training scores compare from step `since` on."""
    evaluations = [line for line in lines if is_evaluation(line)]
    if evaluations and evaluations[-1].get("eval/change") is not None:
        return held_out_verdict(evaluations[-1])
    steps = [line for line in lines if not is_evaluation(line) and line["step"] >= since]
    unchecked = "Nothing held out has been compared yet"
    if not evaluations:
        unchecked = "Nothing is held out to confirm that: set data.eval"
    name = "reward" if not steps or "reward" in steps[-1] else "loss"  # of a warm start
    trend, when = History(steps).trend(name), _since(since - 1)
    # Offline, the reward is the data's.
    if not trend or (name == "reward" and steps[-1].get("entropy") is None):
        hint = "" if evaluations else " Set data.eval to measure it."
        return Verdict("unclear", f"There is too little{when} to tell whether it learns.{hint}")
    if any(line.get("curriculum_skipped") for line in steps):
        why = "The curriculum chooses the prompts, so the training reward does not show learning"
        return Verdict("unclear", f"{why}. {unchecked}.")
    moved = (
        ("rose" if trend.gain > 0 else "fell") if trend.is_significant else "went, within noise,"
    )
    span = f"from {format_score(trend.before)} to {format_score(trend.after)}{when}"
    return Verdict("unclear", f"The training {name} {moved} {span}. {unchecked}.")


def headline(evaluation: Line) -> str:
    """The measure that a verdict goes by."""
    return "loss" if "eval/loss" in evaluation and "eval/pass@1" not in evaluation else "reward"


def held_out_verdict(evaluation: Line) -> Verdict:
    name = headline(evaluation)
    when = _since(evaluation.get("eval/change_since", 0))
    direction, text = _movement(evaluation, name, "change", when)
    outcome = "better" if (direction > 0) == (name == "reward") else "worse"
    return Verdict(outcome if direction else "unclear", f"Held-out {name} {text}")  # type: ignore[arg-type]


def reward_changes(evaluation: Line) -> list[str]:
    """A sentence on each source, and on each of several rewards."""
    measure, rewards = headline(evaluation), _changes(evaluation, "rewards/")
    return [
        *(f"On {name}, {measure} {text}" for name, (_, text) in source_changes(evaluation).items()),
        *(f"rewards/{name} {text}" for name, (_, text) in rewards.items()),
    ]


def source_changes(evaluation: Line) -> dict[str, tuple[float, str]]:
    """The `_movement` of each source."""
    return {n.rpartition("/")[0]: each for n, each in _changes(evaluation, "sources/").items()}


def _changes(evaluation: Line, kind: str) -> dict[str, tuple[float, str]]:
    prefix = f"eval/change/{kind}"
    names = [key.removeprefix(prefix) for key in evaluation if key.startswith(prefix)]
    return {
        name: _movement(evaluation, kind + name, f"change/{kind}{name}")
        for name in names
        if evaluation[prefix + name] is not None
    }


def _movement(evaluation: Line, name: str, key: str, when: str = "") -> tuple[float, str]:
    """The change if it is beyond noise, else 0; and the rest of a sentence that says so."""
    after, change = evaluation[f"eval/{name}"], evaluation[f"eval/{key}"]
    low, high = evaluation[f"eval/low/{key}"], evaluation[f"eval/high/{key}"]
    span = f"from {format_score(after - change)} to {format_score(after)}{when}"
    if low is None:
        return 0, f"went {span}. One prompt cannot show a change."
    interval = f"{change:+.3g}, 95% interval {low:+.3g} to {high:+.3g}"
    if low <= 0 <= high:
        return 0, f"went {span}, which is within noise ({interval})."
    return change, f"{'rose' if change > 0 else 'fell'} {span} ({interval})."


def _since(step: int) -> str:
    return f" since the new baseline at step {step}" if step else ""


def measures(evaluation: Line) -> dict[str, str]:
    """Each held-out measure with its interval, as text."""
    names = [key.removeprefix("eval/low/") for key in evaluation if key.startswith("eval/low/")]
    rewards = [name for name in names if name.startswith("rewards/")]
    found = {}
    for name in names or ["reward"]:
        if name.startswith("change") or rewards == [name]:
            continue
        value, low, high = (evaluation.get(f"eval/{p}{name}") for p in ("", "low/", "high/"))
        interval = "" if low is None else f" [{format_score(low)}, {format_score(high)}]"
        found[name] = format_score(value) + interval
    return found


def format_score(value: float | None) -> str:
    return "none" if value is None else f"{round(value, 3) + 0.0:.3f}"
