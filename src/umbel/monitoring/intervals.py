"""95% intervals over prompts. A prompt's completions are alike, so they count as one draw."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

ByPrompt = Sequence[Sequence[float]]  # each prompt's values, of which it may have none


class Estimate(NamedTuple):
    mean: float | None
    low: float | None = None
    high: float | None = None


def estimate(by_prompt: ByPrompt) -> Estimate:
    """The mean of all values, with Wilson's interval at the sample size that their variance
    implies. Unlike mean ± t·error it stays honest where nearly all succeed, or nearly none."""
    values = [value for each in by_prompt for value in each]
    count = sum(map(bool, by_prompt))
    if count < 2:
        return Estimate(fmean(values) if values else None)
    mean, lowest, highest = fmean(values), min(values), max(values)
    if lowest >= 0 and highest <= 1:
        lowest, highest = 0, 1
    span, variance = highest - lowest, _variance_of_mean(_deviations(by_prompt))
    share = (mean - lowest) / span if span else 0.5
    if not span or (0 < share < 1 and variance <= (1e-12 * span) ** 2):
        return Estimate(mean, mean, mean)
    size = share * (1 - share) * span**2 / variance if 0 < share < 1 else count
    weight = _quantile(count) ** 2 / size
    centre = (share + weight / 2) / (1 + weight)
    half = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    low, high = (lowest + span * end for end in (centre - half, centre + half))
    return Estimate(mean, min(max(low, lowest), mean), max(min(high, highest), mean))


def change(before: ByPrompt, after: ByPrompt) -> Estimate:
    """The difference of the two means, paired by prompt, with Student's interval."""
    old, new = estimate(before).mean, estimate(after).mean
    if old is None or new is None:
        return Estimate(None)
    count = min(sum(map(bool, before)), sum(map(bool, after)))
    if count < 2:
        return Estimate(new - old)
    error = math.sqrt(_variance_of_mean(_deviations(after) - _deviations(before)))
    half = _quantile(count) * error
    return Estimate(new - old, new - old - half, new - old + half)


def _deviations(by_prompt: ByPrompt) -> np.ndarray:
    """Each prompt's deviation from the mean, weighted by how many values it has."""
    totals, counts = (np.array([of(each) for each in by_prompt]) for of in (math.fsum, len))
    return (totals - counts * totals.sum() / counts.sum()) / counts.mean()


def _variance_of_mean(deviations: np.ndarray) -> float:
    return float(deviations.var(ddof=1)) / len(deviations)


def _quantile(count: int) -> float:
    return float(stdtrit(count - 1, 0.975))
