"""What the loop tells those who watch it."""

from collections.abc import Sequence
from dataclasses import dataclass

from umbel.groups import ScoredGroup


@dataclass(frozen=True)
class Record:
    """A training step or an evaluation."""

    step: int
    split: str  # "train" or "eval"
    metrics: dict[str, float | None]  # a line of metrics.jsonl
    groups: Sequence[ScoredGroup]
    advantages: Sequence[Sequence[float]]  # [groups, completions]


class Listener:
    def on_record(self, record: Record) -> None:
        """A step or an evaluation has finished."""

    def on_activity(self, activity: str) -> None:
        """The loop has begun something that takes time, such as "sampling"."""
