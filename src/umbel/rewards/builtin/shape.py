"""Rewards for the shape of a text: `length`, `repetition` and `diversity`. Empty text gets 0."""

import builtins
import re
from statistics import fmean
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from umbel.errors import InputError
from umbel.rewards.builtin.base import Builtin, Case, checked_options, each

# A word, a mark, or a character of a script without spaces. Long runs are cut, so they repeat.
_PIECE = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]{1,20}|[^\w\s]")


@checked_options
def length(
    min: NonNegativeInt = 1,
    max: PositiveInt = 256,
    ramp: PositiveInt | None = None,
    unit: Literal["tokens", "words", "characters"] = "tokens",
) -> Builtin:
    """1 from `min` to `max`. Falls to 0 over `ramp` more (by default `max`), and toward empty."""
    if min > max:
        raise InputError(f"length, option min: {min} is above max = {max}. Raise max.")

    def score(case: Case) -> float:
        if unit != "tokens":
            size = len(case.text.split() if unit == "words" else case.text)
        elif case.ids is None:
            raise InputError('length needs completion_ids to count tokens. Pass unit="words".')
        else:
            size = len(case.ids)
        if not case.text.strip():
            return 0.0
        if size < min:
            return size / min
        return builtins.max(0.0, 1 - builtins.max(0, size - max) / (ramp or max))

    return each("length", score)


@checked_options
def repetition(n: PositiveInt = 3) -> Builtin:
    """The share of runs of `n` words that are new: 1 for a text that never repeats itself."""

    def score(case: Case) -> float:
        runs = _runs(case.text, n)
        return len(set(runs)) / len(runs) if runs else 0.0

    return each("repetition", score)


@checked_options
def diversity(n: PositiveInt = 2) -> Builtin:
    """1 less the mean overlap (Jaccard, on runs of `n` words) with the rest of the group."""

    def score(cases: list[Case]) -> list[float | None]:
        runs = [set(_runs(case.text, n)) for case in cases]
        scores: list[float | None] = []
        for index, own in enumerate(runs):
            others = [
                other
                for place, other in enumerate(runs)
                if place != index and cases[place].group == cases[index].group
            ]
            if own and others:
                scores.append(1 - fmean(len(own & other) / len(own | other) for other in others))
            else:
                scores.append(None if own else 0.0)
        return scores

    return Builtin("diversity", score)


def _runs(text: str, n: int) -> list[tuple[str, ...]]:
    pieces = _PIECE.findall(text.casefold())
    starts = range(max(1, len(pieces) - n + 1) if pieces else 0)
    return [tuple(pieces[start : start + n]) for start in starts]
