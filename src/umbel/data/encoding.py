"""From a prompt to the tokens the model reads."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Literal

from umbel.data.calls import Schemas
from umbel.data.chat_templates import ChatRenderer, check_variables
from umbel.data.conversations import as_turns
from umbel.data.formatting import PromptFormatter
from umbel.data.image_processor import ImageError
from umbel.data.image_rows import NO_IMAGES, RowImages
from umbel.data.literal import LiteralTokenizer, unmarked
from umbel.errors import InputError
from umbel.groups import Messages, Prompt, Row


class Encoder:
    def __init__(
        self,
        tokenizer: Any,
        chat: Literal["auto", "messages"] | bool,
        template_args: dict[str, Any],
        now: datetime,
        warn: Callable[[str], None] = lambda _text: None,
        images: RowImages = NO_IMAGES,
    ) -> None:
        """`now` is the date for chat templates that print one, so that it holds for the run."""
        self.tokenizer, self.literal = tokenizer, LiteralTokenizer(tokenizer, images.processor)
        self._row_images = images
        self._has_template = bool(tokenizer.chat_template)
        self._chat = self._has_template if isinstance(chat, str) else chat
        self._text_is_a_turn = self._chat and chat != "messages"
        if self._chat and not self._has_template:
            raise InputError(
                "data.chat: it is true, but the tokenizer has no chat template. "
                "Remove the key, or use an instruction-tuned model."
            )
        self.renderer = (
            ChatRenderer(tokenizer, template_args, now, images=images.processor)
            if self._chat
            else None
        )
        check_variables([*template_args], self.renderer.template if self.renderer else "", warn)
        self._opening_ids = self._opening()

    def is_raw(self, prompt: str | Messages) -> bool:
        """Whether the model reads it with no chat template."""
        return isinstance(prompt, str) and not self._text_is_a_turn

    def encode(
        self,
        given: str | Messages,
        system: str | None,
        row: Row,
        place: str,
        tools: Schemas | None = None,
    ) -> Prompt:
        """`tools` go to the chat template. `Chat.begin` also serves a template that has none."""
        with_system = self._add_system(given, system, place)
        if isinstance(with_system, str) and self.is_raw(with_system):
            text, opening_ids = with_system, self._opening_ids
        else:  # a chat template writes its own opening
            text, opening_ids = self._render(with_system, place, tools), []
        ids = self._tokenize(text, place)
        if ids[: len(opening_ids)] != opening_ids:
            ids = opening_ids + ids
        if not ids:
            raise InputError(f"{place}: the prompt has no tokens. Fill it in or remove the row.")
        return Prompt(row, place, given, with_system, unmarked(text), tuple(ids))

    def encode_row(self, formatter: PromptFormatter, row: Row, place: str) -> Prompt:
        given, system = formatter.format(row, place)
        attached = self._row_images.attach(given, row, place, formatter.columns)
        return self.encode(attached.prompt, system, row, place)

    def _add_system(self, given: str | Messages, system: str | None, place: str) -> str | Messages:
        if system is None:
            return given
        if isinstance(given, str) and not self._text_is_a_turn:
            return f"{system}\n\n{given}"
        messages = as_turns(given)
        if messages[0]["role"] == "system":
            raise InputError(
                f"{place}: the prompt has a system message, and data.system sets another. "
                "Remove one of them."
            )
        return [{"role": "system", "content": system}, *messages]

    def _render(self, prompt: str | Messages, place: str, tools: Schemas | None) -> str:
        if not self.renderer:
            cause = "data.chat is false" if self._has_template else "the tokenizer has no template"
            raise InputError(
                f"{place}: the prompt is a list of messages, but {cause}. "
                "Give prompts as text, or use a chat model with data.chat left out."
            )
        renderer = self.renderer if tools is None else self.renderer.with_tools(tools)
        return renderer.render(as_turns(prompt), place)

    def _tokenize(self, text: str, place: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{place}: the prompt holds half a character, {text[error.start]!r}. Remove it."
            ) from None
        try:
            return self.literal.encode(text)
        except ImageError as error:
            raise InputError(f"{place}: {error}") from None

    def _opening(self) -> list[int]:
        """The special tokens, such as BOS, that the tokenizer puts in front of any text."""
        bare, full = self._tokenize("a", "tokenizer"), self.tokenizer("a")["input_ids"]
        return full[: full.index(bare[0])] if bare and bare[0] in full else []
