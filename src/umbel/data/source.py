"""Rename and transform one source's rows, into the columns that prompts and rewards read."""

from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

from umbel.config.data import DataConfig, SourceConfig
from umbel.config.environment import EnvironmentConfig
from umbel.data.answer_leaks import is_gold_name
from umbel.data.columns import respellings
from umbel.data.conversations import as_messages
from umbel.data.formatting import PromptFormatter, empty_prompt, named_columns
from umbel.data.rows import Rows
from umbel.data.split_names import is_for_training
from umbel.data.targets import TargetFormatter
from umbel.data.templates import placeholders
from umbel.data.transforming import Transform
from umbel.data.views import RenamedRows, RowsView
from umbel.errors import InputError, suggestion
from umbel.groups import Row


class Source:
    """A source of `data.train` or `data.eval`. Its own keys take the place of `data`'s."""

    rows: Rows  # all of them, or the first of a stream

    def __init__(
        self,
        config: SourceConfig,
        key: str,
        data: DataConfig,
        reward_columns: Collection[str],
        tokenizer: Callable[[], Any],
        note: Callable[[str], None],
        environment: EnvironmentConfig | None = None,
        supervised: bool = False,
    ) -> None:
        self.environment, self._supervised = config.environment or environment, supervised
        self.config, self.key, self.reward_columns = config, key, reward_columns
        self.trains, self._data, self._note = is_for_training(key), data, note
        self.name = data.name_of(key)
        self.wanted = {
            *named_columns(self._value("prompt"), self._value("system")),
            *placeholders(self._value("target") or ""),
            *reward_columns,
        }
        self._transform = None
        if use := self._value("transform"):
            self._transform = Transform(use, self._key("transform"), data.workers, tokenizer)
        self._is_first = True

    @cached_property
    def formatter(self) -> PromptFormatter:
        keys = self._key("prompt"), self._key("system")
        templates = self._value("prompt"), self._value("system")
        empty = empty_prompt(self._data, self.environment)
        whole = self._supervised and not self._value("target")
        return PromptFormatter(*templates, self._columns, self._data.last_turn, keys, empty, whole)

    def target_formatter(self, has_rewards: bool) -> TargetFormatter:
        given = self._value("target"), self._key("target"), self._columns, self.formatter
        return TargetFormatter(*given, is_optional=has_rewards and not self.trains)

    @property
    def tools_column(self) -> str | None:
        """The column that says which tools a row's prompt describes."""
        if self.environment:
            return self.environment.tools_column
        return "tools" if self._supervised and "tools" not in self._data.ignore_columns else None

    def prepare(self, rows: Rows) -> Rows | None:
        """`None` if the transform leaves none. A stream's rows come here some at a time."""
        rows = self._renamed(rows)
        if self._transform:
            count, rows = len(rows), self._transform.apply(rows)
            if self._is_first and len(rows) < count:
                self._note(
                    f"{self._key('transform')} dropped {count - len(rows):,} of {count:,} rows of "
                    f"{self.key}."
                )
        if not len(rows):
            return None
        rows = self._respelled(rows)
        if self._is_first:
            self._columns = rows.columns
        prepared = _SourceRows(rows, self, self._answer_columns(rows))
        if self._is_first:
            self.rows, self._is_first = prepared, False
        return prepared

    def _value(self, name: str) -> Any:
        own = getattr(self.config, name)
        return getattr(self._data, name) if own is None else own

    def _key(self, name: str) -> str:
        return f"{'data' if getattr(self.config, name) is None else self.key}.{name}"

    def _renamed(self, rows: Rows) -> Rows:
        rename, key = self.config.rename, f"{self.key}.rename"
        for column in rename.keys() - set(rows.columns) if self._is_first else ():
            raise InputError(
                f"{key}: there is no column {column!r} (found {rows.columns}). "
                f"Correct it.{suggestion(column, rows.columns)}"
            )
        for column in set(rename.values()) & set(rows.columns) - rename.keys():
            raise InputError(f"{key}: there already is a column {column!r}. Rename it too.")
        return RenamedRows(rows, lambda _columns: rename) if rename else rows

    def _respelled(self, rows: Rows) -> Rows:
        respell = partial(respellings, wanted=self.wanted)
        renames = {old: new for shape in rows.shapes for old, new in respell(shape).items()}
        for old, new in renames.items():
            self._note(f"The column {old!r} is read as {new!r}.")
        return RenamedRows(rows, respell) if renames else rows

    def _answer_columns(self, rows: Rows) -> list[str]:
        """Under which names rewards are offered the turn that answers a row's conversation."""
        early = [rows[index] for index in range(min(len(rows), 16))]
        if not any(as_messages(value) for row in early for value in row.values()):
            return []
        if all(self.formatter.answer(row) is None for row in early):
            return []
        return sorted(filter(is_gold_name, self.reward_columns)) or ["answer"]


class _SourceRows(RowsView):
    """Rows that know their source. One without a gold column gets its conversation's last turn,
    under each name in `answers`."""

    def __init__(self, rows: Rows, source: Source, answers: list[str]) -> None:
        super().__init__(rows)
        self.sources, self._source, self._answers = [source], source, answers
        for shape, place in rows.shapes.items():
            self.shapes.setdefault((*shape, *self._missing(shape)), place)

    def __getitem__(self, index: int) -> Row:
        row = self._rows[index]
        missing = self._missing(row)
        return row | dict.fromkeys(missing, self._source.formatter.answer(row)) if missing else row

    def source(self, index: int) -> Source:
        return self._source

    def _missing(self, columns: Collection[str]) -> list[str]:
        return [] if any(name in columns for name in self._answers) else self._answers
