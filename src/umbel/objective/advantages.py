"""A completion's score relative to others."""

import math
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean, stdev

Scores = Sequence[float | None]

_FP32_ROUNDING = 2**-22


def scored(scores: Scores) -> list[float]:
    return [score for score in scores if score is not None]


def has_zero_variance(scores: Scores) -> bool:
    """Whether the scores differ by no more than rounding, which dividing by their spread would
    turn into a signal."""
    values = scored(scores)
    if len(values) < 2:
        return True
    # Capped, so that a large constant added to a reward does not hide real differences.
    rounding = min(_FP32_ROUNDING * max(map(abs, values)), 1e-5) + 1e-12
    return max(values) - min(values) <= rounding


def spread(scores: Scores) -> float:
    """The standard deviation, dividing by n - 1."""
    return 0.0 if has_zero_variance(scores) else stdev(scored(scores))


def relative(
    scores: Scores, batch_scores: Scores, baseline: str, scale: str, population_spread: bool
) -> list[float]:
    """The built-in advantage: (score - baseline) / (spread + 1e-4), as in TRL."""
    own = _moments(tuple(scores))
    batch = _moments(tuple(batch_scores)) if "batch" in (baseline, scale) else own
    count, mean, width = batch if baseline == "batch" else own
    if baseline == "none":
        centred = [score or 0.0 for score in scores]
    elif not width:
        centred = [0.0] * len(scores)
    else:
        # A score less the others' mean is its distance from the mean of all, times n / (n - 1).
        factor = count / (count - 1) if baseline == "leave_one_out" else 1
        centred = [0.0 if score is None else (score - mean) * factor for score in scores]
    if scale == "none":
        return centred
    count, _, width = batch if scale == "batch" else own
    width *= math.sqrt((count - 1) / count) if population_spread and count else 1
    return [value / (width + 1e-4) for value in centred]


def advantages(
    groups: Sequence[Scores], baseline: str, scale: str, population: bool = False
) -> list[list[float]]:
    """The built-in advantage of a whole step. A completion with no score gets 0."""
    everything = [score for group in groups for score in group]
    return [relative(group, everything, baseline, scale, population) for group in groups]


def group_advantages(scores: Scores) -> list[float]:
    return advantages([scores], "group", "group")[0]


@lru_cache(4)  # each group asks for the batch's
def _moments(scores: tuple[float | None, ...]) -> tuple[int, float, float]:
    """The count, the mean and the spread."""
    values = scored(scores)
    return len(values), fmean(values or [0]), spread(scores)
