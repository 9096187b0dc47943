"""Give a reward function the arguments it names, in TRL's form or for one completion."""

import copy
import inspect
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from umbel.data.image_rows import with_pictures
from umbel.data.rows import Rows
from umbel.errors import InputError
from umbel.groups import Completion, Prompt
from umbel.model.reasoning import Marks
from umbel.rewards.builtin.base import Builtin
from umbel.rewards.columns import MISSING, reach, require_gold


@dataclass(frozen=True)
class TrainerState:
    """What a reward gets as `trainer_state`."""

    global_step: int  # steps finished
    max_steps: int
    epoch: float


@dataclass(frozen=True)
class Context:
    """What a completion has of its own, apart from its group."""

    prompt: Prompt
    environment: Any = None  # the user's object, not yet closed


@dataclass(frozen=True)
class Item:
    """A completion to be scored."""

    group: int
    prompt: Prompt
    completion: Completion
    parsed: dict[str, Any] | None = None  # by the tokenizer's response template
    environment: Any = None

    @property
    def is_chat(self) -> bool:
        """Whether TRL would give it as messages."""
        return not isinstance(self.prompt.given, str) or bool(self.prompt.tools)


def _as_trl_gives_it(item: Item, parsed: bool = False) -> Any:
    if not item.is_chat:
        return item.completion.text
    if item.completion.transcript:
        return with_pictures(item.completion.transcript.messages)
    return [(parsed and item.parsed) or {"role": "assistant", "content": item.completion.text}]


def _ids_after_prompt(item: Item) -> list[int]:
    """Without the opening, which is the end of an episode's own prompt."""
    transcript = item.completion.transcript
    return [*map(int, item.completion.ids[transcript.opening_tokens if transcript else 0 :])]


def _ground_truth(item: Item) -> Any:
    found = (reach(item.prompt.row, name) for name in _GROUND_TRUTHS)
    return next((value for value in found if value is not MISSING), None)


_Getters = dict[str, Callable[[Item], Any]]
_OF_BATCH: _Getters = {
    "prompts": lambda item: with_pictures(item.prompt.given),
    "completions": _as_trl_gives_it,
    "completion_ids": _ids_after_prompt,
    "rows": lambda item: item.prompt.row,
    "prompt_texts": lambda item: item.prompt.text,
    "group_ids": lambda item: item.group,
}
_OF_ONE: _Getters = {
    "prompt": lambda item: with_pictures(item.prompt.given),
    "completion": lambda item: item.completion.text,
    "completion_ids": _ids_after_prompt,
    "row": lambda item: item.prompt.row,
    "prompt_text": lambda item: item.prompt.text,
}
# Only in a run with episodes: in any other, these names are free for columns.
_OF_EPISODE: _Getters = {
    "transcript": lambda item: item.completion.transcript,
    "environment": lambda item: item.environment,
}
_LIVE = {"environment", "environments"}  # passed as they are, not copied
_GROUND_TRUTHS = "ground_truth", "reward_model.ground_truth", "answer"
# verl's `compute_score`. Its batch form has each name in the plural.
_OF_VERL: _Getters = {
    "solution_str": lambda item: item.completion.text,
    "ground_truth": _ground_truth,
    "data_source": lambda item: item.prompt.row.get("data_source"),
    "extra_info": lambda item: item.prompt.row.get("extra_info"),
}
_COMPLETIONS = {"completion", "completions", "completion_ids"}
LOGGERS = "log_extra", "log_metric", "log_warning"
# TRL has no such arguments, so `**kwargs` does not get them.
_ONLY_IF_NAMED = {"rows", "prompt_texts", "group_ids", "row", "prompt_text"}
_ONLY_IF_NAMED |= {"log_warning", "reasoning_marks"}
PASSED = {*_OF_BATCH, *_OF_ONE, *_OF_VERL, *LOGGERS, "trainer_state", "reasoning_marks"}


class Signature:
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        options: Collection[str],
        form: str | None = None,
        of_episodes: Collection[str] = (),
    ) -> None:
        """`form` is the config's `completions`. `of_episodes` has what the run's episodes offer,
        of `transcript` and `environment`."""
        self._name = name
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise InputError(f"reward {name!r}: its arguments are unknown. Wrap it.") from None
        parameters = signature.parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._named = {p.name for p in named} - set(options)
        self._required = [p.name for p in named if p.default is p.empty and p.name in self._named]
        self._builtin_needs = getattr(function, "required_columns", ())
        self._single_values = getattr(function, "single_values", ())
        self._options = set(options)
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.one_at_a_time = "completion" in self._named and "completions" not in self._named
        self._getters = _OF_ONE if self.one_at_a_time else _OF_BATCH
        self._verls: dict[str, str] = {}  # by the argument's name
        if self._named & {"solution_str", "solution_strs"} and not self._named & _COMPLETIONS:
            self.one_at_a_time = "solution_str" in self._named
            self._verls = {name + "s" * (not self.one_at_a_time): name for name in _OF_VERL}
            self._getters = (_OF_ONE if self.one_at_a_time else _OF_BATCH) | {
                argument: _OF_VERL[name] for argument, name in self._verls.items()
            }
        elif form and not self.one_at_a_time:
            parsed = partial(_as_trl_gives_it, parsed=True)
            getter = _OF_ONE["completion"] if form == "text" else parsed
            self._getters = _OF_BATCH | {"completions": getter}
        plural = "s" * (not self.one_at_a_time)
        offered = {name + plural: _OF_EPISODE[name] for name in of_episodes}
        self._of_episodes = {n for n in offered if n in self._named or n == "environments"}
        self._getters = self._getters | {name: offered[name] for name in self._of_episodes}
        if isinstance(function, Builtin):  # to these, an observation is no part of the length
            self._getters["completion_ids"] = lambda item: list(item.completion.sampled_ids)
        self._ours = {*self._getters, *LOGGERS, "trainer_state", "reasoning_marks"}
        self._ours -= _ONLY_IF_NAMED - self._named
        refusal = f"reward {name!r} takes {signature}, but arguments are passed by name."
        if any(p.kind is p.POSITIONAL_ONLY for p in parameters):
            fix = "Wrap it in a function with no `/` that takes `completion` or `completions`."
            raise InputError(f"{refusal} {fix}")
        if not (self._takes_all or self._verls or self._named & _COMPLETIONS):
            fix = "Name one `completion` for a single text, or `completions` for a list."
            raise InputError(f"{refusal} {fix}")
        self.takes_completions = "completions" in self._named
        self.loggers = [logger for logger in LOGGERS if self._wants(logger)]

    @property
    def columns(self) -> set[str]:
        """The columns that the function is known to read."""
        needs = {name for choices in self._needs for name in choices}
        needs |= {name.partition(".")[0] for name in needs}
        return needs | self._named - self._ours - {"prompt", "completion"}

    @property
    def names_environment(self) -> bool:
        return bool(self._named & self._of_episodes & _LIVE)

    @property
    def _needs(self) -> list[tuple[str, ...]]:
        """Columns that are not simply arguments. Of those in a tuple, any one will do."""
        required = {self._verls.get(name) for name in self._required}
        verls = {"ground_truth": _GROUND_TRUTHS, "data_source": ("data_source",)}
        return [*self._builtin_needs, *(verls[name] for name in verls if name in required)]

    def check(self, rows: Rows, warn: Callable[[str], None]) -> None:
        """Raise unless `rows` have every column that the function needs."""
        needed_by = f"reward {self._name!r}"
        fix = "Add it." if self._verls else "Add it, or name yours in the reward's options."
        for choices in self._needs:
            require_gold(rows, choices, needed_by, fix, choices[0] in self._single_values)
        for column in (name for name in self._required if name not in self._ours):
            if column == "labels" and column not in rows.columns and "answer" in rows.columns:
                warn(f"reward {self._name!r} needs `labels`, and gets the column 'answer'.")
                continue
            singular = f"{column}s" in self._getters and column != "completion"
            if column == "prompt" or (singular and column not in rows.columns):
                raise InputError(
                    f"{needed_by} takes a list of completions, so its argument {column!r} must be "
                    f"plural too. Rename it to {column}s."
                )
            rows.require([column], needed_by, "Add it, or rename the function's argument.")
        whole = "row" if self.one_at_a_time else "rows"
        for column in self._ours.intersection(rows.columns) - {"prompt", *self._verls}:
            if column in self._named - _ONLY_IF_NAMED or column in ("row", "rows"):
                warn(
                    f"reward {self._name!r} gets umbel's {column!r}, not the data's column of that "
                    f"name. It can read the column from the argument `{whole}`."
                )

    def arguments(self, items: Sequence[Item], state: TrainerState, marks: Marks) -> dict[str, Any]:
        """The keywords of one call, but for the loggers. They are copies, and may be changed."""
        getters = {name: get for name, get in self._getters.items() if name in self._ours}
        columns = dict.fromkeys(column for item in items for column in item.prompt.row)
        for column in columns.keys() - self._ours - {"prompt", "completion"}:
            getters[column] = lambda item, column=column: item.prompt.row.get(column)  # type: ignore[misc]
        if "labels" in self._required and "labels" not in columns:
            getters["labels"] = lambda item: item.prompt.row.get("answer")
        if "completion" in columns and "completion" in self._named - self._ours:
            getters["completion"] = lambda item: item.prompt.row.get("completion")
        live = self._of_episodes & _LIVE
        values = {
            name: [get(item) if name in live else copy.deepcopy(get(item)) for item in items]
            for name, get in sorted(getters.items())
            if self._wants(name)
        }
        arguments = {name: each[0] if self.one_at_a_time else each for name, each in values.items()}
        whole = {"trainer_state": state, "reasoning_marks": marks}
        return arguments | {n: v for n, v in whole.items() if n in self._ours and self._wants(n)}

    def _wants(self, name: str) -> bool:
        unnamed_too = self._takes_all and name not in self._options
        return name in self._named or (unnamed_too and (name in self._ours or name not in LOGGERS))


def unwrapped(function: Any) -> Any:
    return unwrapped(function.func) if isinstance(function, partial) else function


def seems_to_read_strings(function: Any) -> bool:
    """Whether `completions` is annotated as a list of strings, and no `content` is ever named."""
    parameter = inspect.signature(function).parameters.get("completions")
    if not parameter or not re.fullmatch(r"[\w.]+\[str\]", str(parameter.annotation)):
        return False
    target = unwrapped(function)
    try:
        source = inspect.getsource(target if inspect.isroutine(target) else type(target))
    except (OSError, TypeError):
        return False
    return not re.search(r"""["']content["']""", source)
