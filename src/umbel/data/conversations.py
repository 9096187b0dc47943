"""Recognise a conversation in the shapes that data sets give it."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from umbel.groups import Messages

_ROLE_KEYS = "role", "from", "speaker", "author", "sender"
_CONTENT_KEYS = "content", "value", "text", "parts", "message"
_ROLES = {
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai"], "assistant"),
    "system": "system",
}
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*["']\w+["']\s*:""")
# An ending that the model is meant to continue: <think>, [THINK], a code fence, a brace, a colon.
_OPEN_END = re.compile(r"(<[A-Za-z_|]+>|\[THINK\]|```[a-z]+|[{:])\s*\Z")


def as_messages(value: Any) -> Messages | None:
    """`value` as messages with `role` and `content`, or `None` if it is no conversation."""
    is_list, value = isinstance(value, list), parsed(value)
    if isinstance(value, str):
        return None
    if isinstance(value, Mapping):
        lists = [each for each in value.values() if isinstance(each, list)]
        if value.keys() & {"messages", "conversations"}:
            return as_messages(value.get("messages") or value.get("conversations"))
        if len(lists) == len(value) and len(set(map(len, lists))) == 1:  # a list for each key
            value = [dict(zip(value, each, strict=True)) for each in zip(*lists, strict=True)]
        elif "role" in value and "content" in value:
            value = [value]
    if not isinstance(value, list | tuple) or not all(isinstance(v, Mapping) for v in value):
        return None
    turns = list(map(_usual_keys, value))
    if not turns or not all(map(_role, turns)):
        return None
    messages = list(map(_message, turns))
    # Records of other kinds have a role or a sender too.
    is_chat = any(m["role"] == "user" for m in messages) and all("content" in m for m in messages)
    return messages if is_chat or (is_list and all("role" in turn for turn in value)) else None


def parsed(value: Any) -> Any:
    """`value` as a list, if it is an array, or a list of objects written out in a cell."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    for parse in (json.loads, ast.literal_eval) if _WRITTEN_OUT.match(value) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value.strip())
    return value


def content_text(content: Any) -> str | None:
    """The text of a message's content, or `None` if some of it is not text."""
    if isinstance(content, str):
        return content
    if isinstance(content, Mapping):
        is_text = content.get("type") in (None, "text", "input_text", "output_text")
        return content["text"] if is_text and isinstance(content.get("text"), str) else None
    if isinstance(content, list | tuple):
        parts = [content_text(part) for part in content]
        return None if None in parts else "".join(filter(None, parts))
    return None


def text_of(message: Mapping[str, Any]) -> str:
    return content_text(without_images(message.get("content"))) or ""


def is_image_block(part: Any) -> bool:
    kind = part.get("type") if isinstance(part, Mapping) else None
    return kind in ("image", "image_url", "input_image")


def image_blocks(turns: Messages) -> Iterator[Any]:
    for turn in turns:
        if isinstance(content := turn.get("content"), list | tuple):
            yield from filter(is_image_block, content)


def without_images(content: Any) -> Any:
    if not isinstance(content, list | tuple):
        return content
    return [part for part in content if not is_image_block(part)]


def as_turns(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def all_text(prompt: str | Messages) -> str:
    return "\n".join(map(text_of, as_turns(prompt)))


def is_left_open(message: Mapping[str, Any]) -> bool:
    return _OPEN_END.search(text_of(message)[-100:]) is not None


def _usual_keys(turn: Mapping[str, Any]) -> Mapping[str, Any]:
    """Read `Role` and `Content`, and LangChain's `type`, as `role` and `content`."""
    if _role(turn):
        return turn
    turn = {str(key).lower(): value for key, value in turn.items()}
    if not _role(turn) and str(turn.get("type")) in _ROLES:
        turn["role"] = turn.pop("type")
    return turn


def _role(turn: Mapping[str, Any]) -> str | None:
    name = next((turn[key] for key in _ROLE_KEYS if isinstance(turn.get(key), str)), None)
    return name and _ROLES.get(name.strip().lower(), name)


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    role_key = next(key for key in _ROLE_KEYS if isinstance(turn.get(key), str))
    message = {"role" if key == role_key else key: value for key, value in turn.items()}
    if key := next((key for key in _CONTENT_KEYS if turn.get(key) is not None), None):
        content = turn[key].tolist() if hasattr(turn[key], "tolist") else turn[key]
        if key != "content":
            del message[key]
        message["content"] = str(content) if isinstance(content, int | float) else content
    return message | {"role": _role(turn)}
