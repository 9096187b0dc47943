"""The `math` reward: math-verify, in a process that is killed at the time limit."""

import logging
import re
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

from pydantic import PositiveFloat

from umbel.importing import import_extra
from umbel.rewards.builtin.answers import after_reasoning, braced, marked_answer, without_echo
from umbel.rewards.builtin.base import (
    Builtin,
    Case,
    UnusableGold,
    checked_options,
    each,
)
from umbel.rewards.builtin.numbers import ends_in_guesses
from umbel.worker import Worker, WorkerDied

_ONE_AT_A_TIME = threading.Lock()


@checked_options
def math(column: str = "answer", timeout_seconds: PositiveFloat = 5) -> Builtin:
    """1 if the final answer is mathematically equal to the gold one, else 0."""
    if not find_spec("math_verify"):  # only the worker pays for importing it
        import_extra("math_verify", "the math reward", "math-verify")

    def score(case: Case) -> float:
        value = case.row[column]
        gold = marked_answer(str(value))
        gold = str(value).strip() if gold is None else gold
        if not gold or value is None or braced(gold + "}") != gold:
            raise UnusableGold(value)
        text = without_echo(case.text, case.question)
        timed_out = False
        try:
            verdict = _check(gold, text, timeout_seconds)
        except (TimeoutError, WorkerDied):
            verdict, timed_out = False, True
            case.log_warning(
                f"a check was killed after {timeout_seconds:g} s and scored 0. "
                "Such checks are counted in logged/math/timed_out"
            )
        case.log_metric("math/timed_out", float(timed_out))
        if verdict is None:
            raise UnusableGold(value)
        return float(verdict)

    reward = each("math", score, [column])
    reward.close = _stop_worker
    return reward


def _check(gold: str, text: str, timeout_seconds: float) -> bool | None:
    with _ONE_AT_A_TIME:
        return _worker().call((gold, text), timeout_seconds)


def _stop_worker() -> None:
    _worker().stop()


@cache
def _worker() -> Worker:
    return Worker(_make_checker)


def _make_checker() -> Callable[[str, str], bool | None]:
    math_verify = import_extra("math_verify", "the math reward", "math-verify")
    logging.disable()  # it warns that its own time limits, which signals enforce, are off

    @lru_cache(1024)
    def parse(text: str) -> list[Any]:
        return math_verify.parse(text, fallback_mode="no_fallback", parsing_timeout=None)

    def check(gold: str, text: str) -> bool | None:
        """`None` if the gold answer means nothing to the parser and was not matched as text."""
        marked = marked_answer(text)
        if ends_in_guesses(marked or text) and (marked is None or "," not in gold):
            marked = ""
        expected = parse(_boxed(gold))
        if not expected and not re.search(r"\w", re.sub(r"\\[a-zA-Z]+", "", gold)):
            return None
        if _squeezed(after_reasoning(text) if marked is None else marked) == _squeezed(gold):
            return True
        found = parse(after_reasoning(text) if marked is None else _boxed(marked))
        return bool(math_verify.verify(expected, found, timeout_seconds=None))

    check(r"\frac{1}{2}", "0.5")  # the parser warms up before the clock runs
    return check


def _boxed(answer: str) -> str:
    """`answer` as the parser's input. One that has its own maths delimiters keeps them."""
    return answer if re.search(r"(?<!\\)\$.+\$|\\\(", answer) else f"\\boxed{{{answer}}}"


def _squeezed(text: str) -> str:
    return re.sub(r"\s|\\left|\\right|\\!|(?<!\\)\$", "", text)
