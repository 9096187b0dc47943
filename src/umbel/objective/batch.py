"""A step's groups with their advantages and divisors fixed, before anything is skipped or cut."""

from collections.abc import Sequence
from dataclasses import dataclass

from umbel.config.objective import ObjectiveConfig
from umbel.groups import ScoredGroup
from umbel.objective.advantage_function import Advantage

Place = tuple[int, int]  # a group's number, and a completion's index in it


@dataclass(frozen=True)
class Batch:
    groups: tuple[ScoredGroup, ...]
    advantages: list[list[float]]  # [groups, completions]
    weights: dict[Place, float]  # of each of a trained completion's tokens, in its update's loss
    tokens: int  # trained tokens in the step, those of skipped completions included
    # Per update of a pass, the completions that have a gradient. The rest need no computing.
    parts: list[list[Place]]
    step: int = 1


def make_batch(
    groups: Sequence[ScoredGroup],
    objective: ObjectiveConfig,
    max_tokens: int,
    skips: bool = True,
    advantage: Advantage | None = None,
    step: int = 1,
) -> Batch:
    """`skips` leaves completions that have no gradient out of the parts."""
    values = (advantage or Advantage(objective))(groups, step)
    skips = skips and (objective.loss is None or objective.skip_zero_advantage)
    lengths = {
        (number, index): sum(completion.trained_mask)
        for number, group in enumerate(groups)
        for index, completion in enumerate(group.completions)
        if any(completion.trained_mask) and not (objective.mask_truncated and completion.truncated)
    }
    tokens, completions = sum(lengths.values()), sum(len(group.completions) for group in groups)

    def divisor(length: int) -> int:
        per_completion = {"sequence": length, "max_tokens": max_tokens, "sum": 1}
        if objective.average == "token":
            return tokens
        return completions * per_completion[objective.average]

    def moves(number: int, index: int) -> bool:
        if objective.beta or objective.entropy_bonus or not skips:
            return True
        if objective.surrogate == "listwise":  # equal scores ask for equal probabilities
            return groups[number].scores[index] is not None
        return values[number][index] != 0

    # Each update divides by an equal share of the step, so a token weighs the same in any of them.
    weights = {place: objective.updates / divisor(length) for place, length in lengths.items()}
    parts: list[list[Place]] = [[] for _ in range(objective.updates)]
    for place in lengths:
        if moves(*place):
            parts[place[0] * objective.updates // len(groups)].append(place)
    return Batch(tuple(groups), values, weights, max(tokens, 1), parts, step)
