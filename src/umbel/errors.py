"""The errors umbel raises on purpose, and the pieces their messages share."""

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path


class InputError(Exception):
    """Something the user gave is wrong. The message names the place, the cause and the fix."""


class TrainingError(Exception):
    """The run cannot go on, though its input was accepted."""


class OutOfMemory(TrainingError):
    """Nothing more can be shrunk to fit. The message says what the user can change."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, after a space; empty if none is near."""
    by_folded = {name.strip().lower(): name for name in known}
    near = difflib.get_close_matches(word.strip().lower(), by_folded, n=1)
    return f" Did you mean {by_folded[near[0]]!r}?" if near else ""


def either(*options: object) -> str:
    """A sentence of those options that are text."""
    *others, last = [option for option in options if option and isinstance(option, str)]
    text = f"{', '.join(others)}, or {last}" if others else last
    return f"{text[0].upper()}{text[1:]}."


def brief(value: object, limit: int = 80) -> str:
    """`value` as it would be written in code, shortened to fit in a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def user_traceback(error: BaseException) -> str:
    """The traceback of an error in a user's code, less the frames that led into it."""
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parent), "<frozen importlib")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format()).rstrip()


def drop_frames(error: BaseException) -> None:
    """Free all that the tracebacks of `error` and its causes hold, and note where it was raised.

    Clearing the frames is not enough: a cleared frame still holds its function's closure.
    """
    if isinstance(error, KeyboardInterrupt):
        error.add_note(
            "Interrupted at:\n" + "".join(traceback.format_tb(error.__traceback__, -3)).rstrip()
        )
    pending: list[BaseException | None] = [error]
    while pending:
        if (each := pending.pop()) is not None and each.__traceback__:
            each.__traceback__ = None
            pending += [each.__cause__, each.__context__]
