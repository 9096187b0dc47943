"""Warn early about rewards that cannot teach anything."""

from collections.abc import Callable

from umbel.monitoring.listener import Listener, Record
from umbel.objective.advantages import is_flat, scored

_STEPS_WATCHED = 3


class SignalWatch(Listener):
    def __init__(self, steps: int, warn: Callable[[str], None]) -> None:
        self._last_step, self._warn = min(steps, _STEPS_WATCHED), warn
        self._records: list[Record] = []

    def on_record(self, record: Record) -> None:
        if record.split != "train" or record.step > self._last_step:
            return
        self._records.append(record)
        if record.step < self._last_step:
            return
        groups = [group for each in self._records for group in each.groups]
        self._records = []
        multiline = any("\n" in c.text.strip() for group in groups for c in group.completions)
        for name in groups[0].rewards:
            if all(is_flat(group.rewards[name]) for group in groups):
                values = {score for group in groups for score in scored(group.rewards[name])}
                self._warn(
                    f"reward {name!r} gives no signal: it has not yet preferred one completion "
                    f"of a group to another. {_likely_cause(values, multiline)}"
                )


def _likely_cause(values: set[float], multiline: bool) -> str:
    if not values:
        return "It scored nothing. Check its gold column, and when it returns None."
    if len(values) > 1:
        return (
            "It depends on the prompt alone, or each prompt is too easy or too hard for the model."
        )
    if values != {0}:
        return f"It always gave {min(values):g}. Make it harder, unless it is only a guard."
    pattern = " A pattern needs re.DOTALL for `.` to match a line break." if multiline else ""
    return f"It always gave 0. Give partial credit, or raise sampling.max_tokens.{pattern}"
