"""Which turns of a row a warm start trains on."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from umbel.data.answer_leaks import is_gold_name
from umbel.data.conversations import as_messages, content_text, parsed, text_of
from umbel.data.formatting import ROWS_CHECKED, PromptFormatter
from umbel.data.rows import Rows
from umbel.data.templates import Template, placeholders
from umbel.errors import InputError, brief
from umbel.groups import Messages, Prompt, Row

_ROLES = "system", "developer", "user", "assistant", "tool"
_LIKELY = "completion", "response", "output"
_FIX = "Correct it, or remove the row: a data.transform that returns None drops it."


class TargetFormatter:
    def __init__(
        self,
        template: str | None,
        key: str,
        columns: Collection[str],
        prompts: PromptFormatter,
        is_optional: bool,
    ) -> None:
        """`is_optional` for held-out rows that rewards can score without one."""
        self._key, self._prompts, self._is_optional = key, prompts, is_optional
        self._is_conversation = template is None
        if template in columns:
            raise InputError(
                f"{key}: {template!r} is a column's name, but this key is a template, so every "
                f'answer would be that word. Write "{{{template}}}".'
            )
        is_absent = is_optional and set(placeholders(template or "")).isdisjoint(columns)
        self._template = None if is_absent or not template else Template(template, columns, key)

    def check(self, rows: Rows) -> None:
        for index in range(min(len(rows), ROWS_CHECKED)):
            turns = self._turns_after(rows[index], place := rows.place(index))
            check_turns(turns or [], place)

    def with_target(self, prompt: Prompt) -> Prompt:
        turns = self._turns_after(prompt.row, prompt.place)
        return replace(prompt, target=turns, trains_own_turns=self._is_conversation)

    def _turns_after(self, row: Row, place: str) -> Messages | None:
        """Those that follow the row's prompt, up to the last of the assistant's."""
        template = self._template
        missing = [each for each in template.columns if row.get(each) is None] if template else []
        turns: Messages = []
        if template and not missing:
            listed = template.sole_column and as_messages(row[template.sole_column])
            turns = listed or [{"role": "assistant", "content": template.fill(row, place)}]
        elif self._is_conversation:
            turns = self._prompts.held_back(row)
        while turns and turns[-1]["role"] != "assistant":  # no trained token depends on it
            turns = turns[:-1]
        if turns or self._is_optional:
            return turns or None
        if template:
            cause = f"{missing[0]!r} is missing or null" if missing else "it has no assistant turn"
            raise InputError(f"{place}: {self._key} gives no answer, as {cause}. {_FIX}")
        column = answer_column(row) or "answer"
        raise InputError(
            f"{place}: a warm start needs an answer to train on, and it has no assistant turn "
            f'(found {list(row)}). Set a template such as {self._key} = "{{{column}}}".'
        )


def answer_column(row: Row) -> str | None:
    """The column that most likely holds the row's answer."""
    filled = [str(name) for name, value in row.items() if value not in (None, "")]
    return next((name for name in filled if name in _LIKELY or is_gold_name(name)), None)


def tools_in(prompt: Prompt, column: str | None) -> list[dict[str, Any]]:
    """The JSON schemas in the row's `column`, as chat templates take them."""
    listed = parsed(prompt.row.get(column or ""))
    tools = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    schemas = [
        each if "function" in each else {"type": "function", "function": each} for each in tools
    ]
    for schema in schemas:
        if not isinstance(schema["function"], dict) or not schema["function"].get("name"):
            raise InputError(f"{prompt.place}: the tool {brief(schema)} has no name. {_FIX}")
    return schemas


def check_turns(turns: Messages, place: str) -> None:
    for before, turn in zip([{}, *turns], turns, strict=False):
        role, content = turn["role"], turn.get("content")
        if role not in _ROLES:
            raise InputError(
                f"{place}: a turn has the role {role!r}. Use {', '.join(_ROLES)}, with calls in "
                "an assistant turn's `tool_calls`. A data.transform can convert it."
            )
        if content is not None and content_text(content) is None:
            raise InputError(
                f"{place}: a turn has the content {brief(content)}, but umbel gives the model "
                "only text. Make it text (JSON in a string), or remove the row."
            )
        if role == "assistant" and not text_of(turn).strip() and not turn.get("tool_calls"):
            raise InputError(f"{place}: an answer is empty, and would teach silence. {_FIX}")
        if role == before.get("role") == "assistant":
            raise InputError(f"{place}: two assistant turns follow each other. Join them.")
