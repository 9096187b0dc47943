"""The `number` reward."""

import math
import re
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from typing import Any

from umbel.rewards.builtin.answers import after_reasoning, marked_answer, without_echo
from umbel.rewards.builtin.base import Builtin, Case, UnusableGold, checked_options, each

_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)%-])-[$€£]?)?"  # after an operand, a dash is no sign
    r"(?P<value>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,3}\b)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<under>\d+))?",
    re.ASCII,
)
_LATEX = {
    r"\\[dt]?frac\s*\{(-?\d+)\}\s*\{(\d+)\}": r"\1/\2",
    r"(?<=\d)(\{,\}|,?\\[,!] ?)(?=\d{3})": ",",
    r"\\\$": "$",
    "\N{MINUS SIGN}": "-",
}
_BETWEEN_GUESSES = re.compile(r"(?:[\s,;|]|\bor\b)+")
_MOST_DIGITS = 1000


@checked_options
def number(column: str = "answer") -> Builtin:
    """1 if the final number equals that of the gold answer, else 0."""

    def score(case: Case) -> float:
        gold = _gold(case.row[column])
        return float(final_number(without_echo(case.text, case.question)) == gold)

    return each("number", score, [column])


def final_number(text: str) -> Fraction | None:
    """The marked answer's number, or else the last one. `None` if there are rival guesses."""
    marked = marked_answer(text)
    text = after_reasoning(text) if marked is None else marked.rpartition("=")[2]
    for pattern, replacement in _LATEX.items():
        text = re.sub(pattern, replacement, text)
    found = list(_NUMBER.finditer(text))
    if not found:
        return None
    if marked is None:
        return None if _last_are_guesses(found) else _value(found[-1])
    # A marked answer may go on, as in "72 clips in 2 months".
    return None if len(set(_leading_list(found))) > 1 else _value(found[0])


def ends_in_guesses(text: str) -> bool:
    """Whether the last numbers are a bare list of three or more that are not all the same."""
    return _last_are_guesses(list(_NUMBER.finditer(text)))


def _last_are_guesses(found: list[re.Match[str]]) -> bool:
    listed = _leading_list(found[::-1])
    after = found[-1].string[found[-1].end() :] if found else ""
    in_brackets = re.match(r"\s*(\\right)?\\?[)\]}$]", after)
    return len(listed) > 2 and len(set(listed)) > 1 and not in_brackets


def _leading_list(found: list[re.Match[str]]) -> list[Fraction | None]:
    """The values of the first numbers, for as long as only separators stand between them."""
    values = list(map(_value, found[:1]))
    for one, other in pairwise(found):
        gap = one.string[min(one.end(), other.end()) : max(one.start(), other.start())]
        if not _BETWEEN_GUESSES.fullmatch(gap):
            break
        values.append(_value(other))
    return values


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _MOST_DIGITS or not int(match["under"] or 1):
        return None
    value = Fraction(Decimal(match["value"].replace(",", ""))) / int(match["under"] or 1)
    return -value if match["minus"] else value


def _gold(value: Any) -> Fraction:
    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    if is_number and math.isfinite(value):
        return Fraction(str(value))
    if not isinstance(value, str) or (gold := final_number(value)) is None:
        raise UnusableGold(value)
    # Unmarked, "2\sqrt{3}" or "(1, 2)" would pass for its last digit.
    answer = marked_answer(value) or value
    if re.search(r"\\(sqrt|pi)|\^|^\s*[(\[].*,.*[)\]]\s*$", answer):
        raise UnusableGold(value)
    return gold
