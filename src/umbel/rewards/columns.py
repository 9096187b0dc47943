"""Find a gold value in a row, also inside a column: `reward_model.ground_truth`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from umbel.data.rows import Rows
from umbel.errors import InputError, brief, suggestion
from umbel.groups import Row

MISSING: Any = object()
_ROWS_CHECKED = 200
_GOLD_NAMES = "ground_truth", "answer", "target", "solution", "value", "text"


def reach(row: Row, name: str) -> Any:
    """The column `name`, or else what its dotted parts lead to, or else `MISSING`."""
    if name in row:
        return row[name]
    value: Any = row
    for part in name.split("."):
        value = _opened(value)
        if isinstance(value, Mapping) and part in value:
            value = value[part]
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return None if value is None else MISSING
    return value


def require_gold(
    rows: Rows, choices: Sequence[str], needed_by: str, fix: str, is_single_value: bool
) -> None:
    """Raise unless the rows have one of `choices`. Inside a column, the first rows are checked."""
    for index in range(min(len(rows), _ROWS_CHECKED)):
        row = rows[index]
        found = [value for name in choices if (value := reach(row, name)) is not MISSING]
        if not found:
            raise InputError(
                f"{rows.place(index)}: no column {choices[0]!r}, which {needed_by} needs "
                f"(found {list(row)}). {fix}{_hint(row, choices[0])}"
            )
        if is_single_value and isinstance(found[0], Mapping) and not index:
            raise InputError(
                f"{rows.place(index)}: the column {choices[0]!r} holds {brief(found[0])}, but "
                f"{needed_by} needs one value. Name it in the reward's options, after a dot."
                + _hint(row, choices[0])
            )
    rows.require([*choices, *(name.partition(".")[0] for name in choices)], needed_by, fix)


def _dotted_names(value: Any, name: str = "") -> Iterator[str]:
    """The name of each value in a row, or in its column `name`."""
    if isinstance(table := _opened(value), Mapping) and table:
        for key, item in table.items():
            yield from _dotted_names(item, f"{name}.{key}" if name else str(key))
    else:
        yield name


def _hint(row: Row, wanted: str) -> str:
    """A sentence that offers the name that the user may have meant, after a space."""
    names = list(_dotted_names(row))
    inside = [name for name in names if name.startswith(f"{wanted}.")]
    if not inside and "." in wanted:
        return suggestion(wanted, names)
    nested = inside or [name for name in names if "." in name]
    likely = [name for last in _GOLD_NAMES for name in nested if name.endswith(f".{last}")]
    if choice := next(iter(likely or inside), None):
        return f" Did you mean {choice!r}?"
    return suggestion(wanted, names)


def _opened(value: Any) -> Any:
    """A CSV file holds a table as JSON text."""
    if isinstance(value, str) and value.startswith('{"'):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
