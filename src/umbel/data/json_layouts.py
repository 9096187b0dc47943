"""Find the rows in a JSON file that is not a plain list of them, as pandas and others write."""

from collections.abc import Callable, Collection
from typing import Any

from umbel.data.columns import folded
from umbel.data.conversations import as_messages
from umbel.data.split_names import split_in

Choose = Callable[[list[str]], list[str]]  # of several named parts, the ones to read


def wrapped_rows(value: Any, wanted: Collection[str], choose: Choose) -> list[Any] | None:
    """The rows in a file that is one object, or `None` if that object is itself the row."""
    if not isinstance(value, dict) or not value:
        return None
    names = set(map(folded, wanted))
    if value.keys() - {"index"} == {"columns", "data"} and _are(value["data"], list):
        return _zipped(value["columns"], value["data"])
    if value.keys() - {"index"} == {"name", "data"} and _are(value["data"], str):  # a Series
        return _zipped([value["name"] or "prompt"], [[cell] for cell in value["data"]])
    if _are_labels(value):
        return list(value.values())
    if _are(list(value.values()), dict) and (rows := _labelled(value, names)):
        return rows
    lists = {name: v for name, v in value.items() if _are(v, object) and not as_messages(v)}
    tables = [name for name, items in lists.items() if _are(items, dict)]
    if not _has(value, names) and (len(tables) == 1 or (tables and all(map(split_in, tables)))):
        return [row for name in choose(tables) for row in value[name]]
    if len(lists) == len(value) and len(set(map(len, lists.values()))) == 1:
        return _zipped(list(value), list(zip(*lists.values(), strict=True)))
    return None


def named_cells(value: Any, wanted: Collection[str]) -> Any:
    """An array's item. Cells with no header are named as in a CSV file, unless they may be meant
    as the prompt."""
    if "prompt" in wanted or not _are(value, object) or as_messages(value):
        return value
    return {f"column_{number}": cell for number, cell in enumerate(value, 1)}


def _labelled(value: dict[str, dict[str, Any]], names: set[str]) -> list[Any] | None:
    """From `{column: {label: cell}}` or `{label: row}`."""
    first = next(iter(value.values()))
    is_square = all(inner.keys() == first.keys() for inner in value.values())
    if is_square and (_are_labels(first) or (_has(value, names) and not _has(first, names))):
        return [{column: cells[label] for column, cells in value.items()} for label in first]
    return list(value.values()) if _has(first, names) and not _has(value, names) else None


def _zipped(columns: Any, rows: list[Any]) -> list[Any] | None:
    fits = isinstance(columns, list) and all(len(cells) == len(columns) for cells in rows)
    return [dict(zip(map(str, columns), cells, strict=True)) for cells in rows] if fits else None


def _are(items: Any, kind: type) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(v, kind) for v in items)


def _are_labels(keys: Collection[str]) -> bool:
    return bool(keys) and all(key.isdecimal() for key in keys)


def _has(keys: Collection[str], names: set[str]) -> bool:
    return not names.isdisjoint(map(folded, keys))
