"""Choose a chat template, and put messages through it in the form that it reads."""

import copy
import json
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from umbel.data.calls import SAMPLE_TOOL, Call, Schemas
from umbel.data.conversations import content_text, text_of
from umbel.data.image_processor import ImageProcessor
from umbel.data.plain_format import as_text
from umbel.errors import InputError, suggestion
from umbel.groups import Messages
from umbel.images import Image, split_at_images
from umbel.system.textfiles import open_text

_REFUSALS = TemplateError, TypeError, ValueError
# It stands for words in a trial. No tool can write it, as none can know it.
MARK = f"UMBEL{secrets.token_hex(8)}M"
_TAG = re.compile(r"\s*(<\w+>|\[[A-Z]+\])")


_KEY = "data.chat_template"


def with_chat_template(tokenizer: Any, choice: str | None, load: Callable[[str], Any]) -> Any:
    """A copy that has the template, and saves it with the model. `load` gets another tokenizer."""
    if choice is None:
        return tokenizer
    own = tokenizer.chat_template
    named = own if isinstance(own, dict) else {"default": own} if own else {}
    if "{{" in choice or "{%" in choice:
        template = choice
    elif choice in named:
        template = named[choice]
    elif choice.endswith((".jinja", ".j2", ".txt")) or Path(choice).is_file():
        with open_text(Path(choice).expanduser(), _KEY) as file:
            template = file.read()
    elif "/" in choice or Path(choice).is_dir():
        if not (template := load(choice).chat_template):
            raise InputError(f"{_KEY}: {choice} has no chat template. Name a model that has one.")
    else:
        raise InputError(
            f"{_KEY}: the tokenizer has no template {choice!r} (it has {list(named)}). "
            f"Name one of those, a .jinja file or a model.{suggestion(choice, named)}"
        )
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template
    return tokenizer


class ChatRenderer:
    def __init__(
        self,
        tokenizer: Any,
        variables: dict[str, Any],
        now: datetime,
        template: str | None = None,
        images: ImageProcessor | None = None,
    ) -> None:
        """`template` names one of the tokenizer's."""
        self._tokenizer, self._variables, self._now = tokenizer, variables, now
        self._images = images
        self.template = _with_date(tokenizer, now, template)

    def with_tools(self, schemas: Schemas) -> "ChatRenderer":
        """One that gives the template these tools."""
        bound = copy.copy(self._for_tools)
        bound._variables = self._variables | ({"tools": list(schemas)} if schemas else {})
        return bound

    def render(self, messages: Messages, place: str) -> str:
        """The text up to where the model goes on: a new turn, or a last assistant one."""
        has_calls = any(each.get("tool_calls") or each["role"] == "tool" for each in messages)
        if has_calls and not self.writes_calls:
            messages = as_text(messages, "python", self.has_tool_role)
        if messages[-1]["role"] != "assistant":
            return self.whole(messages, place)
        with _refusing(place):
            return self._prefilled(messages)

    def whole(self, messages: Messages, place: str, asks: bool = True) -> str:
        """With every turn closed, and the header of the model's next one if it `asks`."""
        with _refusing(place):
            return self._apply(list(map(self._adapted, messages)), asks)

    def probe(self, messages: Messages, asks: bool = True) -> str:
        """The same, or nothing if the template refuses."""
        with suppress(InputError):
            return self.whole(messages, "", asks)
        return ""

    @cached_property
    def writes_calls(self) -> bool:
        text = self.probe(exchange([Call("f", {"a": f"{MARK}1"})], [f"{MARK}2"]))
        return f"{MARK}1" in text and f"{MARK}2" in text

    @cached_property
    def has_tool_role(self) -> bool:
        """Whether it prints a result that follows plain words."""
        turns = [{"role": role, "content": "."} for role in ("user", "assistant")]
        return MARK in self.probe([*turns, {"role": "tool", "name": "f", "content": MARK}])

    @cached_property
    def _for_tools(self) -> "ChatRenderer":
        named = self._tokenizer.chat_template
        name = "tool_use" if isinstance(named, dict) and "tool_use" in named else None
        renderer = ChatRenderer(self._tokenizer, self._variables, self._now, name, self._images)
        renderer._variables = self._variables | {"tools": [SAMPLE_TOOL]}
        renderer.writes_calls, renderer._reads_text, renderer._reads_parts  # noqa: B018 (once)
        return renderer

    @cached_property
    def _wants_json_arguments(self) -> bool:
        """Some templates take a call's arguments only as a string."""
        return not self._tried(exchange([Call("f", {"a": MARK})]))

    def _prefilled(self, messages: Messages) -> str:
        """Many templates put a block of reasoning, often empty and closed, before an assistant's
        words, or cut the one that is there. A prefill that opens its own takes that one's place."""
        *earlier, last = map(self._adapted, messages)
        prefill = text_of(last)
        if not (tag := _TAG.match(prefill)):
            return self._apply([*earlier, last], prefilled=True)
        marked = self._adapted(messages[-1] | {"content": MARK})
        head = self._apply([*earlier, marked], prefilled=True).removesuffix(MARK)
        opening, closing = re.escape(tag[1]), re.escape(f"{tag[1][0]}/{tag[1][1:]}")
        bare = re.sub(rf"(?:(?:{opening}\s*)?{closing}|{opening})\s*\Z", "", head)
        if bare != head or "</" in prefill:
            return bare + prefill
        return self._apply([*earlier, last], prefilled=True)

    def _adapted(self, message: dict[str, Any]) -> dict[str, Any]:
        # Arrow gives every message the keys of all, as nulls, and templates test for the key.
        adapted = {key: v for key, v in message.items() if v is not None or key == "content"}
        if message.get("tool_calls") and self._wants_json_arguments:
            adapted["tool_calls"] = list(map(_with_json_arguments, message["tool_calls"]))
        content = message.get("content")
        content = "" if content is None and message.get("tool_calls") else content
        if (text := content_text(content)) is None:
            return adapted
        if not isinstance(content, list) or len(content) < 2 or message["role"] != "user":
            content = [text]
        if (len(content) > 1 or not self._reads_text) and self._reads_parts:
            return adapted | {"content": [_part(content_text(part)) for part in content]}
        return adapted | {"content": text}

    @cached_property
    def _reads_text(self) -> bool:
        return MARK in self._probe(MARK)

    @cached_property
    def _reads_parts(self) -> bool:
        """Other templates drop typed parts, or print them as Python or JSON."""
        text = self._probe([_part(f"{MARK}1"), _part(f"{MARK}2")])
        return re.search(rf"{MARK}1[^{{}}]*{MARK}2", text) is not None

    def _probe(self, content: Any) -> str:
        return self._tried([{"role": "user", "content": content}])

    def _tried(self, messages: Messages) -> str:
        with suppress(*_REFUSALS):
            return self._apply(messages, asks=messages[-1]["role"] != "assistant")
        return ""

    def _apply(self, messages: Messages, asks: bool = True, prefilled: bool = False) -> str:
        """An image goes to the template as a part of its own, and is then its mark again."""
        pieces = (piece for each in messages for piece in split_at_images(text_of(each)))
        marks = [piece.mark for piece in pieces if isinstance(piece, Image)]
        if not marks or not self._images:
            return self._applied(messages, asks, prefilled)
        token = self._images.token
        # Many templates write images only in a user's turn, and some not at all.
        for roles in ({each["role"] for each in messages}, {"user"}, set()):
            typed = [self._with_images(each, each["role"] in roles) for each in messages]
            with suppress(*_REFUSALS) if roles else nullcontext():
                first, *later = self._applied(typed, asks, prefilled).split(token)
                if len(later) == len(marks) and not (roles and self._image_text is None):
                    return first + "".join(a + b for a, b in zip(marks, later, strict=True))
        raise ValueError(f"it does not keep one {token} for each image")

    def _with_images(self, message: dict[str, Any], as_parts: bool) -> dict[str, Any]:
        content = message.get("content")
        texts = map(content_text, content if isinstance(content, list) else [content])
        pieces = [piece for text in texts for piece in split_at_images(text or "")]
        if all(isinstance(piece, str) for piece in pieces):
            return message
        if as_parts and message["role"] != "tool":
            parts = [_part(p) if isinstance(p, str) else {"type": "image"} for p in pieces]
            return message | {"content": parts}
        assert self._images
        written = self._image_text or self._images.token
        text = "".join(piece if isinstance(piece, str) else written for piece in pieces)
        return self._adapted(message | {"content": text})

    @cached_property
    def _image_text(self) -> str | None:
        """What the template writes for an image between two words, if it writes its token."""
        found = self._probe([_part(MARK), {"type": "image"}, _part(MARK)]).split(MARK)
        return (
            found[1]
            if len(found) == 3 and self._images and self._images.token in found[1]
            else None
        )

    def _applied(self, messages: Messages, asks: bool, prefilled: bool) -> str:
        return self._tokenizer.apply_chat_template(
            messages,
            chat_template=self.template,
            tokenize=False,
            add_generation_prompt=asks and not prefilled,
            continue_final_message=prefilled,
            **self._variables,
        )


def exchange(calls: Sequence[Call], results: Sequence[str] = ()) -> Messages:
    """A question, a turn of `calls`, and their results."""
    ids = [f"call{number:05}" for number in range(len(calls))]  # some templates require nine signs
    entries = [call.entry | {"id": each} for call, each in zip(calls, ids, strict=True)]
    return [
        {"role": "user", "content": MARK},
        {"role": "assistant", "content": "", "tool_calls": entries},
        *(
            {"role": "tool", "name": call.name, "tool_call_id": each, "content": result}
            for call, each, result in zip(calls, ids, results, strict=False)
        ),
    ]


def check_variables(names: list[str], template: str, warn: Callable[[str], None]) -> None:
    """One config may serve models with and without a variable, but a typo is refused."""
    words = set(re.findall(r"[A-Za-z_]\w*", template))
    for name in (name for name in names if name not in words):
        opening = f"data.chat_template_args.{name}: no chat template in use has such a variable"
        near = suggestion(name, (word for word in words if len(word) > 3))
        if get_close_matches(name, words, cutoff=0.85):
            raise InputError(f"{opening}. Correct it.{near}")
        warn(f"{opening}, so it has no effect.{near}")


@contextmanager
def _refusing(place: str) -> Iterator[None]:
    try:
        yield
    except _REFUSALS as error:
        raise InputError(
            f"{place}: the chat template refused the prompt: {error}. "
            "Change the messages, or data.system, to suit it."
        ) from None


def _with_json_arguments(entry: dict[str, Any]) -> dict[str, Any]:
    function = entry.get("function") or {}
    if not isinstance(arguments := function.get("arguments"), dict):
        return entry
    return entry | {"function": function | {"arguments": json.dumps(arguments, ensure_ascii=False)}}


def _part(text: str | None) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _with_date(tokenizer: Any, now: datetime, name: str | None) -> str:
    """The tokenizer's chat template, with `now` written wherever it asks for the time."""
    try:
        template = tokenizer.get_chat_template(name)
    except ValueError:
        raise InputError(
            "data.chat_template: the tokenizer has several and no default. "
            f"Choose from {list(tokenizer.chat_template)}."
        ) from None
    asks = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(asks, lambda call: f"({json.dumps(now.strftime(call[2]))})", template)
