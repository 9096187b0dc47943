"""The `exact` and `regex` rewards."""

import re
from typing import Any

from umbel.errors import InputError
from umbel.rewards.builtin.answers import after_reasoning, marked_answer
from umbel.rewards.builtin.base import Builtin, Case, UnusableGold, checked_options, each


@checked_options
def exact(column: str = "answer", ignore_case: bool = False) -> Builtin:
    """1 if the completion, or the answer that it marks, is the gold text or one of a list."""

    def score(case: Case) -> float:
        offered = {case.text, after_reasoning(case.text), marked_answer(case.text) or ""}
        gold = _accepted(case.row[column], ignore_case)
        return float(any(_comparable(text, ignore_case) in gold for text in offered))

    return each("exact", score, [column])


@checked_options
def regex(
    pattern: str,
    column: str | None = None,
    fullmatch: bool = False,
    dotall: bool = False,
    ignore_case: bool = False,
) -> Builtin:
    """1 if `pattern` matches. With a `column`, its first group must also be the gold text."""
    flags = re.IGNORECASE * ignore_case | re.DOTALL * dotall
    try:
        compiled, across_lines = re.compile(pattern, flags), re.compile(pattern, flags | re.DOTALL)
    except re.error as error:
        raise InputError(f"regex, option pattern: {error}. Correct {pattern!r}.") from None

    def find(regex: re.Pattern[str], text: str) -> re.Match[str] | None:
        return regex.fullmatch(text.strip()) if fullmatch else regex.search(text)

    def score(case: Case) -> float:
        gold = _accepted(case.row[column], ignore_case) if column else None
        match = find(compiled, case.text)
        if not match and find(across_lines, case.text):
            case.log_warning(
                "the pattern missed a completion only because `.` stops at a line break "
                "(no DOTALL). If it should not, set options.dotall = true"
            )
        if not match or gold is None:
            return float(bool(match))
        return float(_comparable(match[min(1, compiled.groups)] or "", ignore_case) in gold)

    return each("regex", score, [column] if column else [])


def _accepted(value: Any, ignore_case: bool) -> set[str]:
    texts = [
        str(item) for item in (value if isinstance(value, list) else [value]) if item is not None
    ]
    forms = [form for text in texts for form in (text, marked_answer(text) or "")]
    if not (accepted := {_comparable(form, ignore_case) for form in forms} - {""}):
        raise UnusableGold(value)
    return accepted


def _comparable(text: str, ignore_case: bool) -> str:
    """Without the white space around it, or after a comma."""
    text = re.sub(r",\s*", ",", " ".join(text.split()))
    return text.casefold() if ignore_case else text
