"""From a row to the prompt its user meant: a string or a list of messages."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from umbel.config.data import DataConfig, LastTurn, MessageConfig
from umbel.config.environment import EnvironmentConfig
from umbel.data.answer_leaks import is_gold_name
from umbel.data.calls import with_read_calls
from umbel.data.conversations import (
    as_messages,
    as_turns,
    content_text,
    image_blocks,
    is_image_block,
    is_left_open,
    text_of,
    without_images,
)
from umbel.data.rows import Rows
from umbel.data.templates import Template, placeholders
from umbel.errors import InputError, brief
from umbel.groups import Messages, Row

ROWS_CHECKED = 20_000  # before training; a bad row after these is skipped when it comes up
_CONVERSATIONS = "messages", "conversations", "conversation", "chat", "dialogue", "dialog"
_FIX = "Fill it in, or remove the row: a data.transform that returns None drops it."


class PromptFormatter:
    def __init__(
        self,
        prompt: str | list[MessageConfig] | None,
        system: str | None,
        columns: Collection[str],
        last_turn: LastTurn = "auto",
        keys: tuple[str, str] = ("data.prompt", "data.system"),
        empty: str | Messages | None = None,
        whole: bool = False,
    ) -> None:
        """`keys` are those under which the user gave `prompt` and `system`. `empty` is the prompt
        of a row that has none, if that is allowed. With `whole`, a conversation is an example: all
        after its last question is the answer."""
        self._empty, self._whole = empty, whole
        self._last_turn, (self._key, system_key) = last_turn, keys
        self._text = Template(prompt, columns, self._key) if isinstance(prompt, str) else None
        self._turns = [
            (turn.role, Template(turn.content, columns, f"{self._key}.{number}.content"))
            for number, turn in enumerate(prompt if isinstance(prompt, list) else [])
        ]
        self._system = Template(system, columns, system_key) if system else None
        parts = [self._text] if self._text else [turn for _, turn in self._turns]
        self._templates = [*parts, *filter(None, [self._system])]
        # The columns that the prompt is made of, not counting the system prompt.
        self._asked = [column for part in parts for column in part.columns]
        # The columns that are the prompt or a turn by themselves, and so may hold a conversation.
        self._sole_columns = {part.sole_column for part in parts} - {None}
        self._is_one_column = len(parts) < 2
        if not parts:
            usual = (*_CONVERSATIONS, "prompt") if whole else ("prompt", *_CONVERSATIONS)
            self._asked = [next((c for c in usual if c in columns), "prompt")]
            self._sole_columns = {*self._asked}
        # Every column that the model reads, with the config key that names it.
        self.columns = dict.fromkeys(self._asked, self._key) | {
            column: each.key for each in self._templates for column in each.columns
        }
        if isinstance(prompt, str) and prompt in columns:
            raise InputError(
                f"{self._key}: {prompt!r} is a column's name, but this key is a template, so every "
                f'prompt would be that word. Write "{{{prompt}}}".'
            )

    def check(self, rows: Rows, warn: Callable[[str], None] = lambda _text: None) -> None:
        """Raise if a row lacks a column that the prompt needs, or an early one makes no prompt."""
        if not self._text and not self._turns and self._empty is None:
            fix = f'Add it, or set a template such as {self._key} = "{{question}}".'
            rows.require(self._asked, "umbel", fix)
        for template in self._templates:
            for column in template.columns:
                rows.require([column], template.key, "Add it, or remove the row.")
        if not self.columns and len(rows) > 1 and self._empty is None:
            warn(
                f"{self._key} names no column, so every row has the same prompt. Add a {{column}}."
            )
        said = set()
        for index in range(min(len(rows), ROWS_CHECKED)):
            row, place = rows[index], rows.place(index)
            prompt = self.format(row, place)[0]
            for warning in () if self._is_left_to_reset(row) else self._warnings(row, prompt):
                if warning not in said:
                    said.add(warning)
                    warn(f"{place}: {warning}")

    def format(self, row: Row, place: str) -> tuple[str | Messages, str | None]:
        """The row's prompt and its system prompt."""
        if self._empty is not None and self._is_left_to_reset(row):
            prompt = as_messages(row.get(self._asked[0])) or self._empty
            return prompt, self._system.fill(row, place) if self._system else None
        for column in (column for column in self.columns if column not in row):
            raise InputError(f"{place}: no column {column!r} (found {list(row)}). {_FIX}")
        if self._asked and all(_is_empty(row[column]) for column in self._asked):
            raise InputError(f"{place}: the prompt is empty, as {self._asked[0]!r} is. {_FIX}")
        system = self._system.fill(row, place) if self._system else None
        prompt = _checked(self._prompt(row, place), place)
        if self._whole and not isinstance(prompt, str):
            prompt = [with_read_calls(turn, place) for turn in prompt]
        return prompt, system

    def answer(self, row: Row) -> str | None:
        """The last turn of the row's conversation, if that is kept from the model."""
        return text_of(turns[-1]) if (turns := self.held_back(row)) else None

    def held_back(self, row: Row) -> Messages:
        """The turns of the row's conversation that are kept from the model."""
        turns = (self._conversation(row, column) for column in self._asked)
        return next((answer for _, answer in turns if answer), [])

    def _is_left_to_reset(self, row: Row) -> bool:
        if self._empty is None or self._text or self._turns:
            return False
        if messages := as_messages(value := row.get(self._asked[0])):
            return content_text(messages[-1].get("content")) == ""
        return value is None or _is_empty(value)

    def _prompt(self, row: Row, place: str) -> Any:
        spliced: dict[str | None, Messages] = {}
        for column in self._asked:
            messages, answer = self._conversation(row, column)
            if not messages:
                continue
            is_asking = bool(answer) or messages[-1]["role"] != "assistant"
            if column in self._sole_columns and (self._is_one_column or is_asking):
                spliced[column] = messages
            elif answer or len(messages) == 1:  # a question, to go inside other text
                question = content_text(messages[0].get("content")) if len(messages) == 1 else None
                row = row | {column: messages if question is None else question}
        if self._turns:
            return [
                message
                for role, turn in self._turns
                for message in spliced.get(turn.sole_column)
                or [{"role": role, "content": turn.fill(row, place)}]
            ]
        if spliced:
            return spliced[self._asked[0]]
        return self._text.fill(row, place) if self._text else row[self._asked[0]]

    def _conversation(self, row: Row, column: str) -> tuple[Messages | None, Messages]:
        """The messages in `column`, if it holds any, and apart from them the turns that answer."""
        messages = as_messages(given := row.get(column))
        roles = [turn["role"] for turn in messages or ()]
        if messages and self._whole and "assistant" in roles[1:]:
            end = len(roles) - roles[::-1].index("assistant")
            start = max((n + 1 for n in range(end) if roles[n] == "user"), default=end - 1)
            return messages[:start], messages[start:end]
        if not messages or len(messages) < 2 or roles[-1] != "assistant":
            return messages, []
        is_answer = self._last_turn == "answer"
        if self._last_turn == "auto" and column in self._sole_columns:
            as_in_trl = "prompt" in column.lower() and isinstance(given, list) and given == messages
            is_answer = not as_in_trl and not is_left_open(messages[-1])
        return (messages[:-1], messages[-1:]) if is_answer else (messages, [])

    def _warnings(self, row: Row, prompt: str | Messages) -> Iterator[str]:
        for column in self._asked if self._last_turn == "auto" and not self._whole else ():
            messages, answer = self._conversation(row, column)
            if answer:
                yield (
                    f"the last turn in {column!r} is taken as the answer: rewards get it, and the "
                    'model does not. Set data.last_turn to "answer" to confirm that, or "prompt".'
                )
            elif (
                messages and messages[-1]["role"] == "assistant" and not is_left_open(messages[-1])
            ):
                yield (
                    f"{column!r} ends with an assistant turn, which the model reads. Set "
                    'data.last_turn to "answer" if it is the answer, or else to "prompt".'
                )
        for column in self._asked:
            value = row[column]
            is_record = isinstance(value, dict) or (isinstance(value, list) and _has_record(value))
            is_json = is_record and content_text(value) is None
            if self._text and isinstance(value, list) and not is_record:
                is_json = True  # as a question and its answer, with no roles
            if column not in self._sole_columns:
                is_json = _has_gold(value)
            if is_json and not as_messages(value):
                yield (
                    f"{column!r} holds neither text nor a conversation, so the model reads all of "
                    "it as JSON. If it should read only a part, pick that with a data.transform."
                )
        asked = [text_of(turn) for turn in as_turns(prompt) if turn["role"] == "user"]
        cells = [row[column] for column in self._asked]
        is_blank = bool(cells) and all(isinstance(c, str) and not c.strip() for c in cells)
        if (is_blank or (asked and not asked[-1].strip())) and not any(
            image_blocks(as_turns(prompt))
        ):
            yield f"the question is blank, and is trained on as it is. {_FIX}"


def empty_prompt(data: DataConfig, environment: EnvironmentConfig | None) -> str | Messages | None:
    """What an environment's `reset` adds its text to, for a row without a prompt."""
    if not (environment and environment.use):
        return None
    return as_turns("") if data.chat == "messages" else ""


def named_columns(prompt: str | list[MessageConfig] | None, system: str | None) -> set[str]:
    """The columns that the templates may mean, known before any data is read."""
    prompt = prompt or "{prompt}"
    texts = [prompt] if isinstance(prompt, str) else [turn.content for turn in prompt]
    return {name for text in (*texts, system or "") for name in placeholders(text)}


def _has_record(items: list[Any]) -> bool:
    return any(isinstance(item, dict | list) for item in items)


def _has_gold(value: Any) -> bool:
    records = value if isinstance(value, list) else [value]
    return any(is_gold_name(str(key)) for each in records if isinstance(each, dict) for key in each)


def _is_empty(value: Any) -> bool:
    return isinstance(value, str | list) and not value


def _checked(prompt: Any, place: str) -> str | Messages:
    is_parts = isinstance(prompt, list) and all(isinstance(part, dict) for part in prompt)
    if isinstance(prompt, str) or (is_parts and content_text(prompt) is not None):
        if not (text := content_text(prompt)):
            raise InputError(f"{place}: the prompt is empty. {_FIX}")
        return text
    if is_parts and any(map(is_image_block, prompt)):
        prompt = [{"role": "user", "content": prompt}]
    if not (messages := as_messages(prompt)):
        raise InputError(
            f"{place}: the prompt is {brief(prompt)}. Make it text, or a list of messages such as "
            '[{"role": "user", "content": "..."}]. A template such as "{column_1}" picks a cell.'
        )
    for number, message in enumerate(messages, 1):
        content = without_images(message.get("content"))
        if content_text(content) is None and (content or not message.get("tool_calls")):
            cause = "no content" if content is None else f"the content {brief(content)}"
            raise InputError(
                f"{place}: message {number} has {cause}, but umbel gives the model only text and "
                "images. Make it text, or remove the row."
            )
    if not any(map(text_of, messages)) and not any(image_blocks(messages)):
        raise InputError(f"{place}: the prompt is empty, as all its messages are. {_FIX}")
    return messages
