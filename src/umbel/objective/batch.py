"""A step's groups with their advantages and divisor fixed, before anything is skipped or cut."""

from collections.abc import Sequence
from dataclasses import dataclass

from umbel.groups import ScoredGroup
from umbel.objective.advantages import group_advantages


@dataclass(frozen=True)
class Batch:
    groups: tuple[ScoredGroup, ...]
    advantages: tuple[tuple[float, ...], ...]  # [groups, completions]
    divisor: int  # trained tokens in the step, those of skipped completions included

    def movers(self) -> list[tuple[int, int]]:
        """(group, index) of the completions that have a gradient. The rest need no computing."""
        return [
            (number, index)
            for number, advantages in enumerate(self.advantages)
            for index, advantage in enumerate(advantages)
            if advantage != 0
        ]


def make_batch(groups: Sequence[ScoredGroup]) -> Batch:
    tokens = sum(sum(each.trained_mask) for group in groups for each in group.completions)
    advantages = tuple(tuple(group_advantages(group.scores)) for group in groups)
    return Batch(tuple(groups), advantages, max(tokens, 1))
