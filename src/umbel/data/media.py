"""Refuse rows with images, sound or tools that are meant for the model, and would not reach it."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from umbel.data.conversations import parsed
from umbel.data.image_rows import NO_IMAGES, RowImages
from umbel.errors import InputError
from umbel.groups import Prompt, Row

_MEDIA = re.compile(
    r"(?i)(\w+_)?(image|img|picture|photo|video|audio)s?(_?(\d+|paths?|urls?|file\w*))?"
)
_TOOLS = re.compile(r"(?i)(available_)?(tool|function)s")
_ADDRESS = re.compile(
    r"(?is)(data:(image|audio|video)/|https?://).*|.+\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac)"
)


class MediaCheck:
    def __init__(
        self,
        ignored: Collection[str],
        reward_columns: Collection[str],
        architecture: Any,
        warn: Callable[[str], None],
        images: RowImages = NO_IMAGES,
    ) -> None:
        self._images = images
        self.ignored, self._reward_columns, self._warn = {*ignored}, reward_columns, warn
        self._is_multimodal = any(
            getattr(architecture, f"{k}_config", None) for k in ("vision", "audio")
        )

    def suspects(self, columns: Iterable[str]) -> list[str]:
        names = (str(column) for column in columns if column not in self.ignored)
        return [name for name in names if _MEDIA.fullmatch(name) or _TOOLS.fullmatch(name)]

    def held_in(self, row: Row) -> bool:
        return any(_tool_names(row[c]) or _kind(row[c], True) for c in self.suspects(row))

    def check(self, prompt: Prompt, read: Collection[str], tools_column: str | None) -> None:
        """`read` are the prompt's columns. An environment reads `tools_column`."""
        for column, value in prompt.row.items():
            if column in self.ignored or column == tools_column or self._images.is_read(column):
                continue
            tools = _tool_names(value) if _TOOLS.fullmatch(str(column)) else []
            if not all(name in prompt.text for name in tools):
                raise InputError(
                    f"{prompt.place}: the column {column!r} describes tools, but the model is not "
                    f"given them. Set environment.tools_column = {json.dumps(column)}, or for "
                    f"single turns put {{{column}}} into data.system. "
                    + self._how_to_ignore(column)
                )
            kind = _kind(value, bool(_MEDIA.fullmatch(str(column))))
            is_for_rewards = column in self._reward_columns and not self._is_multimodal
            if not kind or is_for_rewards or (kind == "address" and column in read):
                continue
            text = (
                f"{prompt.place}: the column {column!r} holds images or sound, but the model is "
                f"given only text. {self._how_to_ignore(column)}"
            )
            if self._images.processor:
                text = (
                    f"{prompt.place}: the column {column!r} holds images or sound, but the model "
                    f"is given only those in `image` or `images`. Rename it: the source's key is "
                    f'rename = {{ {json.dumps(column)} = "image" }}. {self._how_to_ignore(column)}'
                )
            if kind == "content" or self._is_multimodal:
                raise InputError(text)
            self.ignored.add(column)  # a text model cannot have been meant to open the address
            self._warn(text)

    def _how_to_ignore(self, column: str) -> str:
        columns = json.dumps([*sorted(self.ignored), column], ensure_ascii=False)
        return f"To train without it, set data.ignore_columns = {columns}."


def _kind(value: Any, has_media_name: bool) -> str | None:
    """Whether `value` is a picture or the like ("content"), or says where one is ("address")."""
    if isinstance(value, list | tuple):
        return next(filter(None, (_kind(item, has_media_name) for item in value[:8])), None)
    if hasattr(value, "getpixel") or type(value).__name__ in ("AudioDecoder", "VideoDecoder"):
        return "content"
    if not has_media_name:
        return None
    if isinstance(value, Mapping):
        return _kind(list(value.values()), True)
    if isinstance(value, str):
        is_base64 = re.fullmatch(r"[A-Za-z0-9+/]{80,}=*", value) and not value.isalnum()
        return "content" if is_base64 else "address" if _ADDRESS.fullmatch(value) else None
    return "content" if isinstance(value, bytes) or np.ndim(value) else None


def _tool_names(value: Any) -> list[str]:
    """The names of the tools that `value` describes in JSON Schema. Bare words describe none."""
    value = parsed(value)
    names = []
    for tool in value if isinstance(value, list) else [value]:
        if isinstance(tool, Mapping):
            schema = tool["function"] if isinstance(tool.get("function"), Mapping) else tool
            described = schema.keys() & {"parameters", "description", "input_schema"}
            if "name" in schema and (described or schema is not tool):
                names.append(str(schema["name"]))
        elif callable(tool):
            names.append(getattr(tool, "__name__", str(tool)))
    return names
