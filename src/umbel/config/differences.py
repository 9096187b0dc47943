"""Where stored configs differ."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from umbel.config.table import Table


def differences(configs: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """By dotted key, each config's value as text."""
    return text_differences([{k: format_value(v) for k, v in flattened(each)} for each in configs])


def text_differences(flat: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    """The same for configs that are flattened and formatted already."""
    keys = dict.fromkeys(key for each in flat for key in each)
    rows = {key: [each.get(key, format_value(None)) for each in flat] for key in keys}
    return {key: values for key, values in rows.items() if len(set(values)) > 1}


def flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from flattened(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def keys_at_defaults(value: Any, prefix: str = "") -> Iterator[str]:
    """The dotted keys, within a table, that have their default values."""
    if isinstance(value, Table):
        for name, field in type(value).model_fields.items():
            held, default = getattr(value, name), field.get_default(call_default_factory=True)
            if type(held) is type(default) and not isinstance(held, Table) and held == default:
                yield prefix + name
            yield from keys_at_defaults(held, f"{prefix}{name}.")
    elif isinstance(value, list) and value and isinstance(value[0], Table):
        for number, table in enumerate(value):
            yield from keys_at_defaults(table, f"{prefix}{number}.")


def format_value(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False, default=str)
