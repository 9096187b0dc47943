"""A completion's score relative to the rest of its group."""

from collections.abc import Sequence
from statistics import fmean, stdev

Scores = Sequence[float | None]

_FP32_ROUNDING = 2**-22


def scored(scores: Scores) -> list[float]:
    return [score for score in scores if score is not None]


def is_flat(scores: Scores) -> bool:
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
    return 0.0 if is_flat(scores) else stdev(scored(scores))


def group_advantages(scores: Scores) -> list[float]:
    """(score - mean) / (spread + 1e-4), as in TRL. A completion with no score gets 0."""
    if is_flat(scores):
        return [0.0] * len(scores)
    mean, scale = fmean(scored(scores)), spread(scores) + 1e-4
    return [0.0 if score is None else (score - mean) / scale for score in scores]
