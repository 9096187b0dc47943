"""How big a row may be. Both are far above real data, and stop a wrong file from eating memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from umbel.errors import InputError

ROW_CHARACTERS = 2**24
NESTING = 100


def too_big(place: str) -> InputError:
    return InputError(
        f"{place}: the row is over the limit of {ROW_CHARACTERS:,} characters. "
        "Check for a quote or bracket that is never closed, or write one row per line."
    )


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: the row is nested over the limit of {NESTING} levels. Flatten it.")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [
            v for item in containers for v in (item.values() if isinstance(item, dict) else item)
        ]
    return True


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    """The file's lines. Only a newline ends one: U+2028 and its kin are text."""
    for number, line in enumerate(iter(lambda: file.readline(ROW_CHARACTERS + 1), ""), 1):
        if len(line) > ROW_CHARACTERS:
            raise too_big(f"{path}, line {number}")
        yield line
