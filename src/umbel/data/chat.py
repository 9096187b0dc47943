"""The chat format of episodes: a prompt with tools, a sampled turn read, and what follows it.

An episode's ids only grow. What follows a turn is cut from a short stand-in conversation, so no
sampled token is tokenised again, and a template cannot rewrite earlier turns.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, repeat, takewhile
from os.path import commonprefix
from typing import Any, Literal

from umbel.data import plain_format
from umbel.data.calls import (
    SAMPLE_CALL,
    SAMPLE_TOOL,
    UNREADABLE,
    Call,
    Reply,
    Schemas,
    calls_in,
    malformed,
)
from umbel.data.chat_templates import MARK, ChatRenderer, exchange
from umbel.data.conversations import as_turns, content_text, text_of
from umbel.data.encoding import Encoder
from umbel.data.literal import literal, unmarked
from umbel.data.plain_format import PlainFormat
from umbel.data.responses import ResponseReader, find_reader
from umbel.errors import InputError, brief
from umbel.groups import Ending, Messages, Prompt

_KEY = "environment.tool_format"
_ANSWER = {"role": "assistant", "content": MARK}


class Chat:
    def __init__(
        self,
        encoder: Encoder,
        tool_format: Literal["auto"] | PlainFormat = "auto",
        describe_tools: bool = True,
    ) -> None:
        self.encoder, self._format, self._describes = encoder, tool_format, describe_tools
        self.style: PlainFormat = "python" if tool_format == "auto" else tool_format

    def begin(
        self, prompt: Prompt, schemas: Schemas, addition: Any = None, has_calls: bool = False
    ) -> "Dialogue":
        """`addition` is the environment's text for the end of the last message. `has_calls` says
        that calls will follow, even with no `schemas`."""
        added = "" if addition is None else _text(addition, "what `reset` returned")
        read = _appended(prompt.with_system, literal(added))
        renderer = None if self.encoder.is_raw(read) else self.encoder.renderer
        reader = self._reader if renderer and (schemas or has_calls) else None
        listed = [_with_literal_descriptions(schema) for schema in schemas if self._describes]
        if renderer and not reader:
            read = plain_format.as_text(as_turns(read), self.style, renderer.has_tool_role)
        if listed and not (reader and self._template_describes):
            words = plain_format.description(schemas, None if reader else self.style)
            read, listed = _introduced(read, literal(words), renderer), []
        tools = listed if reader else None
        encoded = self.encoder.encode(read, None, prompt.row, prompt.place, tools)
        prompt = replace(
            prompt,
            given=_appended(prompt.given, added),
            with_system=_appended(prompt.with_system, added),
            text=encoded.text,
            ids=encoded.ids,
            tools=tuple(map(dict, schemas)),
        )
        if renderer and tools is not None:
            renderer = renderer.with_tools(tools)
        return Dialogue(prompt, tuple(schemas), self, renderer, reader)

    @cached_property
    def _probed(self) -> ChatRenderer:
        assert self.encoder.renderer
        return self.encoder.renderer.with_tools([SAMPLE_TOOL])

    @cached_property
    def _template_describes(self) -> bool:
        text = self._probed.probe([{"role": "user", "content": "."}])
        return SAMPLE_CALL.name in text

    @cached_property
    def _reader(self) -> ResponseReader | None:
        """`None` if calls are written as plain text."""
        if self._format != "auto" or not self._probed.writes_calls:
            return None
        written = (
            self._probed.probe(exchange([SAMPLE_CALL]), asks=False).rpartition(MARK)[2].rstrip()
        )
        tokenizer, controls = self.encoder.tokenizer, self.encoder.literal.controls.values()
        ends = [written.removesuffix(end) for end in controls if written.endswith(end)]
        for text in (*ends, written):
            if reader := find_reader(tokenizer, text, [SAMPLE_TOOL], [SAMPLE_CALL]):
                return reader
        raise InputError(
            f"{_KEY}: the chat template writes a call as {brief(written, 200)}, which umbel cannot "
            "read. Upgrade transformers, give the tokenizer a response_template, or set this key "
            'to "json" or "python" for a format in plain text.'
        )


@dataclass(frozen=True)
class Dialogue:
    """One prompt's way of talking. It holds nothing of an episode, so a group may share it."""

    prompt: Prompt
    schemas: Schemas
    _chat: Chat
    _renderer: ChatRenderer | None  # `None` for raw text
    _reader: ResponseReader | None

    def read(
        self, ids: Sequence[int], ending: Ending | None = None, before: Sequence[int] = ()
    ) -> Reply:
        """A sampled turn. `before` is the observation that it follows, unless it is the first."""
        tokens = self._chat.encoder.literal
        has_end = bool(ids) and (ending == "eos" or ids[-1] in tokens.special)
        words = list(ids[:-1] if has_end else ids)
        text = tokens.decode(words)
        if not self.schemas or not words:
            return Reply({"role": "assistant", "content": text}, text)
        if not self._reader:
            fields, calls = plain_format.read(text, self.schemas)
        else:
            if has_end and self._reader.reads(tokens.controls.get(ids[-1], "\0")):
                words = list(ids)
            try:
                context = list(before or self.prompt.ids)
                fields, calls = self._reader.read(words, context, self.schemas)
            except UNREADABLE as error:  # the tokenizer's own template may require a field
                fields, calls = {}, [malformed(error)]
        message = {"role": "assistant", "content": ""} | fields
        if whole := [call.entry for call in calls if not call.error]:
            message["tool_calls"] = whole
        elif calls:  # so that a reader of the transcript sees what was tried
            message = {"role": "assistant", "content": text}
        return Reply(message, text, tuple(calls))

    def decode(self, ids: Sequence[int]) -> str:
        return self._chat.encoder.literal.decode(list(ids))

    def written(self, turn: dict[str, Any], before: Sequence[int]) -> list[int]:
        """What the model would have to sample to say `turn`, with its end token. `before` is all
        that lies between the prompt and it."""
        encoder, read = self._chat.encoder, as_turns(self.prompt.with_system)
        tokens, eos = encoder.literal, encoder.tokenizer.eos_token_id
        if not self._reader:
            (turn,) = plain_format.as_text([turn], self._chat.style, False)
        text = text_of(turn)
        if self._renderer:
            is_prefilled = not before and read[-1]["role"] == "assistant"
            tail = self._tail(_ANSWER, [])
            text = text + tail if is_prefilled else self._rendered(turn, tail)
            ends = [n for n in tokens.encode(tail, after="\n") if n in tokens.controls]
            closing = "".join(tail.partition(tokens.controls[ends[0]])[:2]) if ends else ""
            text = text.removesuffix(tail) + closing if text.endswith(tail) else text.rstrip()
        ids = tokens.encode(text, after="\n")
        if ids[-1] in tokens.special or (self._renderer and ends and ids[-1] in tokens.controls):
            return ids
        if eos is None:
            raise InputError("model.tokenizer: it has no EOS to end answers with. Give it one.")
        return [*ids, eos]

    def after_turn(
        self, ids: Sequence[int], turn: dict[str, Any], following: Messages
    ) -> tuple[int, ...]:
        """What follows a `written` turn in a conversation, up to the next one."""
        names = [call.name for call in calls_in(turn["tool_calls"])] if "tool_calls" in turn else []
        results = [
            {"name": each.get("name") or name, "content": text_of(each)}
            for each, name in zip(
                takewhile(lambda each: each["role"] == "tool", following),
                chain(names, repeat(None)),
                strict=False,
            )
        ]
        said = [each | {"content": literal(text_of(each))} for each in following[len(results) :]]
        if results:
            return self.after_results(ids, "eos", results, said)
        if not self._renderer:
            return self._raw("".join(map(text_of, said)))
        return self._after(ids, "eos", _ANSWER, said)

    def after_results(
        self, ids: Sequence[int], ending: Ending, results: Messages, then: Messages | None = None
    ) -> tuple[int, ...]:
        """What follows a turn whose calls gave `results`, up to where the model goes on. `then`
        are turns that come before it does."""
        then = then or []
        names = [literal(each.get("name") or "unknown") for each in results]
        texts = [literal(_text(each["content"], "a tool's result")) for each in results]
        if not self._renderer:
            lines = [*(f"Result: {text}" for text in texts), *map(text_of, then)]
            return self._raw("".join(f"\n{line}" for line in lines) + "\n")
        calls = [Call(name, {"text": MARK}) for name in names]
        question, turn, *answers = exchange(calls, texts)
        if self._reader:
            if len(calls) > 1 and not self._renderer.probe([question, turn], asks=False):
                turn = exchange(calls[:1])[1]  # the template allows one call in a turn
            return self._after(ids, ending, turn, answers + then)
        answers = plain_format.as_text(answers, self._chat.style, self._renderer.has_tool_role)
        return self._after(ids, ending, _ANSWER, answers + then)

    def after_observation(self, ids: Sequence[int], ending: Ending, text: Any) -> tuple[int, ...]:
        """The same for a user's turn."""
        text = literal(_text(text, "an observation"))
        if not self._renderer:
            return self._raw(text)
        return self._after(ids, ending, _ANSWER, [{"role": "user", "content": text}])

    def _rendered(self, turn: dict[str, Any], tail: str) -> str:
        """What the template writes for `turn` after the header that the model is given."""
        assert self._renderer
        question, place = {"role": "user", "content": "."}, self.prompt.place
        header = self._renderer.whole([question], place)
        whole = self._renderer.whole([question, turn], place, asks=False)
        text = text_of(turn)
        is_kept = all(word in whole for word in text.split())
        if whole.startswith(header) and is_kept:
            return whole.removeprefix(header)
        # The header opens reasoning that past turns lack, or the template cuts the reasoning out.
        past = self._renderer.whole([question, _ANSWER], place, asks=False).partition(MARK)[0]
        shared = commonprefix([header, past])  # noqa: RUF071
        if "tool_calls" in turn:
            return whole.removeprefix(shared)
        if (opened := header.removeprefix(shared).strip()) and text.lstrip().startswith(opened):
            text = text.lstrip().removeprefix(opened).lstrip("\n")
        return text + tail

    def _raw(self, text: str) -> tuple[int, ...]:
        return tuple(self._chat.encoder.literal.encode(text, after="\n"))

    def _after(
        self, ids: Sequence[int], ending: Ending, turn: dict[str, Any], following: Messages
    ) -> tuple[int, ...]:
        tokens, last = self._chat.encoder.literal, ids[-1]
        alone, followed = self._tail(turn, []), self._tail(turn, following)
        shared = commonprefix([alone, followed])  # noqa: RUF071 (they are not paths)
        marks = [n for n in tokens.encode(shared, after="\n") if n in tokens.controls]
        end = tokens.controls[marks[-1]] if marks else ""
        # Up to the end token, or all that both have of a call's own closing if there is none.
        cut = shared.rfind(end) + len(end) if end else len(shared) * (turn is not _ANSWER)
        rest = tokens.encode(followed[cut:], after=end or "\n")
        if last in tokens.controls and rest[:1] == [last]:  # it stops on the next turn's header
            return tuple(rest[1:])
        if not marks or last == marks[-1]:
            return tuple(rest)
        if turn is _ANSWER:
            closing = tokens.encode(shared[:cut], after="\n")
            written = closing.index(last) + 1 if last in marks else 0
            return (*(() if ending == "eos" and not written else closing[written:]), *rest)
        # Any end token stands for the one that ends answers, but not for one that opens results.
        is_replaced = ending == "eos" and (marks[-1] in ids[-3:] or end in self._tail(_ANSWER, []))
        return (*(() if is_replaced else marks[-1:]), *rest)

    def _tail(self, turn: dict[str, Any], following: Messages) -> str:
        """What the template writes after the last words of the model's `turn`."""
        assert self._renderer
        messages = [{"role": "user", "content": "."}, turn, *following]
        text = self._renderer.whole(messages, self.prompt.place, asks=bool(following))
        if MARK not in text:
            raise InputError(
                "data.chat_template: the chat template leaves out the model's turns, so an episode "
                "cannot go on after one. Set this key to a template that keeps them."
            )
        return text.rpartition(MARK)[2]


def _text(content: Any, what: str) -> str:
    if (text := content_text(content)) is None:
        raise InputError(
            f"{what} is {brief(content)}, but umbel gives the model only text. Return text."
        )
    return text


def _appended(prompt: str | Messages, text: str) -> str | Messages:
    if isinstance(prompt, str):
        return prompt + text
    if not text:
        return prompt
    *earlier, last = prompt
    if isinstance(parts := last.get("content"), list):
        return [*earlier, last | {"content": [*parts, {"type": "text", "text": text}]}]
    return [*earlier, last | {"content": text_of(last) + text}]


def _introduced(prompt: str | Messages, words: str, by: ChatRenderer | None) -> str | Messages:
    """With `words` after the system prompt, or first of all if the template has none."""
    if by is None:
        return f"{words}\n\n{prompt}"
    first, *later = as_turns(prompt)
    if first["role"] == "system":
        return [first | {"content": f"{text_of(first)}\n\n{words}".lstrip()}, *later]
    system = {"role": "system", "content": words}
    if unmarked(words)[:20] in by.probe([system, {"role": "user", "content": "."}]):
        return [system, first, *later]
    return [first | {"content": f"{words}\n\n{text_of(first)}"}, *later]


def _with_literal_descriptions(schema: Any) -> Any:
    """A server's descriptions of its tools are as foreign as their results."""
    if isinstance(schema, list):
        return list(map(_with_literal_descriptions, schema))
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: literal(value)
        if key == "description" and isinstance(value, str)
        else _with_literal_descriptions(value)
        for key, value in schema.items()
    }
