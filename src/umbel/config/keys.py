"""Walk the schema: which keys exist, and which of them are tables."""

from collections.abc import Iterator, Sequence
from typing import Any, get_args, get_origin

from umbel.config.schema import Config
from umbel.config.table import Table


def subtable(table: type[Table] | None, key: Any) -> type[Table] | None:
    """The table under `key`, or that of each item if it is a list. `None` for a plain value."""
    if table is None or key not in table.model_fields:
        return None
    if key in table.nested:
        return table.nested[key]
    annotation = table.model_fields[key].annotation
    for kind in (annotation, *get_args(annotation)):
        if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Table):
            return kind
    return None


def holds_list(table: type[Table] | None, key: str) -> bool:
    field = table.model_fields.get(key) if table else None
    return field is not None and get_origin(field.annotation) is list


def table_at(path: Sequence[str | int]) -> type[Table] | None:
    table: type[Table] | None = Config
    for part in path:
        if not str(part).isdigit():
            table = subtable(table, part)
    return table


def dotted_keys(table: type[Table] = Config, prefix: str = "") -> Iterator[str]:
    for key in table.model_fields:
        yield prefix + key
        if key not in table.nested and (inner := subtable(table, key)):
            index = "0." if holds_list(table, key) else ""
            yield from dotted_keys(inner, f"{prefix}{key}.{index}")
