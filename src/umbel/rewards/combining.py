"""From several rewards' scores to one."""

import math
from collections.abc import Sequence
from itertools import chain

from umbel.objective.advantages import Scores, group_advantages, scored


def normalised(groups: Sequence[Scores], how: str) -> list[list[float | None]]:
    """One reward's scores, [groups, completions], on a scale that other rewards share."""
    everything = list(chain(*groups))
    values: Sequence[float | None] = everything
    if how == "group":
        values = list(chain(*map(group_advantages, groups)))
    elif how == "batch":
        values = group_advantages(everything)
    elif how == "max":
        largest = max(map(abs, scored(everything)), default=0) or 1
        values = [(score or 0) / largest for score in everything]
    flat = iter(values)
    pairs = [[(score, next(flat)) for score in group] for group in groups]
    return [[None if score is None else value for score, value in group] for group in pairs]


def combined(scores: Scores, weights: Sequence[float], how: str) -> float | None:
    """One completion's score. Rewards that did not score it are left out."""
    pairs = [(s, weight) for s, weight in zip(scores, weights, strict=True) if s is not None]
    total_weight = sum(abs(weight) for _, weight in pairs)
    if not pairs or (not total_weight and any(weights)):  # a weight of 0 means "only log it"
        return None
    if how in ("sum", "mean"):
        total = math.fsum(score * weight for score, weight in pairs)
        return total if how == "sum" else total / (total_weight or 1)
    root = 1 if how == "product" else total_weight or 1
    return math.prod(score ** (weight / root) for score, weight in pairs if weight)
