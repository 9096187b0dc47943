"""Text in which `{column}` is replaced and other braces stay."""

import json
import re
from collections.abc import Collection
from typing import Any

from umbel.errors import InputError, suggestion
from umbel.groups import Row

_BRACES = re.compile(r"\{\{(?P<escaped>[^{}]+)\}\}|\{(?P<name>[^{}]+)\}")
# The text before an argument of LaTeX: \text{m}, \frac{a}{b}, \sqrt[3]{x}, x^{n}.
_LATEX_BEFORE = re.compile(r"(\\[A-Za-z]+\*?(\[[^]]*\])?|[_^])(\{([^{}]|\{[^{}]*\})*\})*\Z")


class Template:
    def __init__(self, text: str, columns: Collection[str], key: str) -> None:
        """Raises if `text` names a column that is not among `columns`."""
        self.key = key
        self.columns: list[str] = []
        self._literals = [""]  # one more than there are columns; they alternate
        end = 0
        for match in _BRACES.finditer(text):
            self._literals[-1] += text[end : match.start()]
            end = match.end()
            name, escaped = match["name"], match["escaped"]
            if name in columns:
                self.columns.append(name)
                self._literals.append("")
            elif escaped and (escaped in columns or _is_word(escaped)):
                self._literals[-1] += f"{{{escaped}}}"
            else:
                self._literals[-1] += match[0]
        self._literals[-1] += text[end:]
        for name in placeholders(text):
            is_mathematics = len(name) == 1 and bool(self.columns)  # {x}, beside a real column
            if name not in columns and _is_word(name) and not is_mathematics:
                raise InputError(
                    f"{key}: the data has no column {name!r} (found {list(columns)}). Name one of "
                    f"those, or write {{{{{name}}}}} to keep the braces.{suggestion(name, columns)}"
                )

    def fill(self, row: Row, place: str) -> str:
        parts = [self._literals[0]]
        for column, literal in zip(self.columns, self._literals[1:], strict=True):
            parts += [self._as_text(row[column], column, place), literal]
        return "".join(parts)

    @property
    def sole_column(self) -> str | None:
        """The column's name, if the template is `{column}` and nothing else."""
        return self.columns[0] if self._literals == ["", ""] else None

    def _as_text(self, value: Any, column: str, place: str) -> str:
        if value is None:
            raise InputError(
                f"{place}: column {column!r} is null, and {self.key} needs it. "
                "Fill it in or remove the row."
            )
        if isinstance(value, list) and value and all(map(_is_typed_text, value)):
            return "".join(part["text"] for part in value)
        if isinstance(value, list | dict):
            return json.dumps(value, ensure_ascii=False, default=str)
        return str(value)


def placeholders(text: str) -> list[str]:
    """Whatever stands in single braces and is not an argument of LaTeX."""
    bare = (m for m in _BRACES.finditer(text) if not _LATEX_BEFORE.search(text, 0, m.start()))
    return [match["name"] for match in bare if match["name"]]


def _is_typed_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def _is_word(text: str) -> bool:
    return re.fullmatch(r"\s*[^\W\d][\w.-]*\s*", text) is not None
