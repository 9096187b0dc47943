"""The `data` table."""

import inspect
import os
import re
from collections.abc import Mapping, Set
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, TypeAdapter, field_validator, model_validator

from umbel.config.environment import EnvironmentConfig
from umbel.config.table import Float, Int, Keywords, NameOrFunction, Strings, Table
from umbel.errors import brief

FORMATS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "csv"),
    **dict.fromkeys([".txt", ".text"], "text"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "sheet"),
    ".parquet": "parquet",
}
LastTurn = Literal["auto", "answer", "prompt"]

# Keys of a source that a row may well have as columns.
_ALSO_COLUMNS = {
    *("name", "prompt", "system", "target", "transform"),
    *("sheet", "environment", "weight", "rewards"),
}


class MessageConfig(Table):
    """A turn of `data.prompt`, when that is a list."""

    role: str
    """`system`, `user` or `assistant`. The model continues a last `assistant` turn."""
    content: str
    """A template."""


def _text_or_messages(value: Any) -> str | list[MessageConfig] | None:
    if isinstance(value, list | tuple) and value:
        return TypeAdapter(list[MessageConfig]).validate_python(value)
    if value is None or (isinstance(value, str) and value):
        return value
    raise ValueError(f'found {brief(value)}. Write a template in quotes, as in "{{question}}".')


_Prompt = Annotated[Any, AfterValidator(_text_or_messages)]


class SourceConfig(Table):
    """One source of `data.train` or `data.eval`. A string alone is its `path`."""

    shorthand = "path"
    nested = {"prompt": MessageConfig, "environment": EnvironmentConfig}  # noqa: RUF012

    path: Any
    """A file, a glob, a folder or a Hub id. In Python also a data set, a list or a stream."""
    name: str | None = Field(default=None, min_length=1)
    """Its rows then have [metrics and a verdict of their own](data.md#several-sources)."""
    weight: Float | None = Field(default=None, gt=0)
    """Its share of the prompts, against the other sources' weights. By default its size."""
    rewards: Strings | None = Field(default=None, min_length=1)
    """The names of the rewards that score it. By default all, or for a held-out source those of
    the training source of the same name."""
    prompt: _Prompt = None
    """For this source, in place of `data.prompt`."""
    system: str | None = None
    """For this source, in place of `data.system`. Empty for none."""
    target: str | None = Field(default=None, min_length=1)
    """For this source, in place of `data.target`."""
    transform: NameOrFunction = None
    """For this source, in place of `data.transform`."""
    environment: EnvironmentConfig | None = None
    """For this source, in place of `environment`, whose limits hold unless it sets its own."""
    streaming: bool = False
    """Read it as training goes, with no download or copy. It needs `steps`."""
    config: str | None = None
    """Which configuration of a Hub data set."""
    split: str | None = None
    """Such as `test` or `train[:10%]`. By default `train`, or for `data.eval` the held-out one.
    `all` reads every split of a folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    rename: dict[str, str] = Field(default={})
    """New names for columns, as in `{ sentence = "source" }`."""
    format: Literal["auto", "json", "csv", "text"] = "auto"
    """How to read a text file. `json` covers JSON Lines, and `csv` any delimiter."""
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    """Between the cells of a CSV file. By default found from the header."""
    encoding: str | None = None
    """Such as `cp1250` or `gbk`. By default UTF-8, UTF-16 or UTF-32, or else Windows-1252."""
    sheet: str | None = None
    """Which sheet of a workbook. By default the first that has the columns."""
    loader: Any = None
    """`file.py:name` or `module.name` of a `fn(path, **options)` that returns the rows. It gets
    `tokenizer` if it names it."""
    options: Keywords = Field(default={})
    """Keyword arguments for `loader`."""
    if_unreachable: Literal["stop", "skip"] = "stop"
    """`skip` goes on without this source, with a warning, if the Hub does not deliver it."""

    @field_validator("environment")
    @classmethod
    def _no_rollout(cls, environment: EnvironmentConfig | None) -> EnvironmentConfig | None:
        if environment and environment.rollout:
            raise ValueError("a rollout serves all sources. Move it to environment.rollout.")
        return environment

    @model_validator(mode="after")
    def _one_way_to_read(self) -> Self:
        if self.options and not self.loader:
            raise ValueError("options has no effect without loader. Set that, or remove it.")
        ours = "config", "split", "revision", "delimiter", "encoding", "sheet"
        for key in (key for key in ours if self.loader and getattr(self, key)):
            raise ValueError(f"{key} has no effect with a loader. Move it into options.")
        return self

    @field_validator("path")
    @classmethod
    def _path_or_rows(cls, value: Any) -> Any:
        if isinstance(value, str) or holds_rows(value):
            if isinstance(value, str) and not value:
                raise ValueError("it is empty. Name a file, a folder or a Hub id.")
            return value
        raise ValueError(f"found {brief(value)}. Name a file, a folder or a Hub id.")


class DataConfig(Table):
    """Where prompts come from. See [Data](data.md)."""

    shorthand = "train"
    either = ("eval", "eval_share")
    nested = {"train": SourceConfig, "eval": SourceConfig, "prompt": MessageConfig}  # noqa: RUF012

    train: Any
    """A source, or a list of sources to join. In Python also a data set, a list or a stream. An
    [environment](agents.md#no-data) that makes its own prompts needs none."""
    eval: Any = None
    """Held-out rows, in the same forms. They are scored and never trained on."""
    eval_share: Float | None = Field(default=None, gt=0)
    """Instead of `eval`, hold out this share of `train`, or from 1 up this many rows."""
    prompt: _Prompt = None
    """A template with `{column}` in it, or a list of messages. By default the `prompt` column."""
    system: str | None = None
    """A system prompt, also a template."""
    target: str | None = Field(default=None, min_length=1)
    """For a [warm start](warm-start.md): a template of the answer to train on. By default the
    assistant turns of the row's conversation."""
    transform: NameOrFunction = None
    """`file.py:name` or `module.name` of a `fn(row)` or `fn(row, tokenizer)` to run on each row."""
    last_turn: LastTurn = "auto"
    """What a last assistant turn in a row's conversation is: the `answer`, for rewards only, or
    part of the `prompt`. See [Conversations](data.md#conversations)."""
    ignore_columns: Strings = Field(default=[])
    """Columns of images, sound or tools to train without. Rewards still get them."""
    image_urls: bool = False
    """Fetch [images](images.md) that the data or a tool names by URL."""
    max_image_pixels: Int = Field(default=64_000_000, ge=1)
    """A larger image is an error, and is not decoded."""
    workers: Int | None = Field(default=None, ge=1)
    """Run `transform` in this many processes."""
    chat: Literal["auto", "messages"] | bool = "auto"
    """Whether a string prompt becomes a user turn. `auto`: if the tokenizer has a chat template.
    `messages`: never, though a prompt that is messages still takes the template."""
    chat_template: str | None = None
    """Another one: a name the tokenizer knows, a `.jinja` file, Jinja text, or a model to take it
    from."""
    chat_template_args: Keywords = Field(default={})
    """Variables for the chat template, as in `{ enable_thinking = false }`."""
    shuffle: bool = True
    """Take the rows in a new order every epoch."""
    curriculum: bool = False
    """[Draw less often](data.md#curriculum) the prompts whose groups have had no variance."""
    buffer_rows: Int = Field(default=1000, ge=1)
    """How many rows of a stream are read ahead, and shuffled among themselves."""
    max_prompt_tokens: Int | None = Field(default=None, ge=1)
    """Rows with longer prompts are skipped and counted. A prompt is never cut."""
    max_sequence_tokens: Int | None = Field(default=None, ge=2)
    """Cut, and count, targets or [scored completions](offline.md) that with their prompt are
    longer."""
    add_eos: bool = True
    """End each scored completion with EOS, unless it is marked `truncated`."""

    @field_validator("eval_share")
    @classmethod
    def _share_or_count(cls, value: float | None) -> float | None:
        if value and value > 1 and not value.is_integer():
            raise ValueError(f"found {value}. Write a share below 1, or a whole number of rows.")
        return value

    @field_validator("train", "eval")
    @classmethod
    def _sources(cls, value: Any) -> SourceConfig | list[SourceConfig] | None:
        if value is None:
            return None
        if isinstance(value, list | tuple) and _are_sources(value):
            return TypeAdapter(list[SourceConfig]).validate_python(value)
        if isinstance(value, Mapping) and hasattr(value, "column_names"):  # a DatasetDict
            value = {"path": value}
        return SourceConfig.model_validate(value)

    @model_validator(mode="after")
    def _share_formatting(self) -> Self:
        """A template that all sources share becomes the default, which `umbel sample` uses."""
        sources = [*self.sources("train").values(), *self.sources("eval").values()]
        for key in ("prompt", "system"):
            own = [getattr(source, key) for source in sources]
            if own and own[0] is not None and own.count(own[0]) == len(own):
                self.resolve(**{key: own[0]})
        return self

    @property
    def is_mixture(self) -> bool:
        """Whether a source has a weight or rewards of its own, and so is a task by itself."""
        sources = self.sources("train") | self.sources("eval")
        return any(each.weight or each.rewards for each in sources.values())

    def name_of(self, key: str) -> str | None:
        """In a mixture a source without a name takes its file's, or else its key."""
        split = key.split(".")[1]
        sources = self.sources(split)
        if sources[key].name or not self.is_mixture:
            return sources[key].name
        names = {k: each.name or _stem(each.path) or k for k, each in sources.items()}
        return names[key] if [*names.values()].count(names[key]) == 1 else key

    def rewards_of(self, key: str) -> tuple[str, ...] | None:
        """The names of those that score a source, if not all do."""
        own, training = self.sources(key.split(".")[1])[key], self.sources("train")
        if own.rewards or key in training:
            return tuple(own.rewards) if own.rewards else None
        namesakes = (k for k in training if self.name_of(key) == self.name_of(k))
        return next(map(self.rewards_of, namesakes), None)

    @property
    def has_held_out(self) -> bool:
        return bool(self.eval or self.eval_share)

    def sources(self, split: str) -> dict[str, SourceConfig]:
        """The sources of `train` or `eval`, each under its dotted key."""
        given = getattr(self, split)
        if isinstance(given, list):
            return {f"data.{split}.{number}": source for number, source in enumerate(given)}
        return {f"data.{split}": given} if given else {}


def _stem(path: Any) -> str | None:
    return Path(path).stem if isinstance(path, str) and "*" not in path else None


def holds_rows(value: Any) -> bool:
    """Whether `value` is a list, a data set or a stream."""
    if hasattr(value, "column_names") or inspect.isgeneratorfunction(value):
        return True
    is_container = hasattr(value, "__iter__") or hasattr(value, "__getitem__")
    return is_container and not isinstance(value, str | bytes | Mapping | Set | Table)


def _are_sources(items: list[Any] | tuple[Any, ...]) -> bool:
    """Tell a list of sources from a list of rows or of prompts, by its first item."""
    first = items[0] if items else None
    if isinstance(first, str):
        spelled_as_path = re.fullmatch(r"\S*[A-Za-z*]\S*(/\S+|\.[a-z]{3,7})", first)
        return bool(spelled_as_path) or _exists(first)
    if isinstance(first, Mapping):
        return "path" in first and _is_source(first)
    is_data = holds_rows(first) and not isinstance(first, list | tuple)
    return isinstance(first, os.PathLike | SourceConfig) or is_data


def _is_source(table: Mapping[str, Any]) -> bool:
    """Tell a source from a row that has a column called `path`. A row's path names no data file,
    and its prompt is no template."""
    known, path = {*SourceConfig.model_fields}, table["path"]
    unknown = table.keys() - known
    if not unknown and (table.keys() == {"path"} or table.keys() - _ALSO_COLUMNS - {"path"}):
        return True
    if isinstance(path, str | os.PathLike):
        path = Path(path).expanduser()
        names_data = path.suffix.lower() in FORMATS or "*" in path.name
        names_data = names_data or (_exists(str(path)) and path.is_dir())
        may_be_data = names_data or (len(path.parts) == 2 and not path.suffix)  # a Hub id
    elif isinstance(path, list | tuple):
        names_data = may_be_data = bool(path) and isinstance(path[0], Mapping)
    else:
        names_data = may_be_data = holds_rows(path) or hasattr(path, "column_names")
    is_template = re.search(r"(?<![\w\\}])\{[^\W\d][\w ]*\}", str(table.get("prompt", "")))
    if is_template and (may_be_data or not unknown):
        return True
    are_typos = all(get_close_matches(str(key), known, cutoff=0.8) for key in unknown)
    is_there = names_data and (not isinstance(path, Path) or _exists(str(path)))
    return are_typos and (is_there if "prompt" in table else may_be_data)


def _exists(name: str) -> bool:
    return len(name.encode(errors="replace")) < 200 and Path(name).exists()
