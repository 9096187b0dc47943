"""The prompts of a data set, tokenised as they are needed, and the order they come in."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from umbel.data.curriculum import Curriculum
from umbel.data.encoding import Encoder
from umbel.data.orders import Seed, order_of
from umbel.data.rows import Rows
from umbel.data.source import Source
from umbel.errors import InputError
from umbel.groups import Prompt

_MOST_SKIPPED = 10_000  # in a row; a stream may be endless


@dataclass(frozen=True)
class LengthLimit:
    context_tokens: int | None  # what the model takes in all, if it says
    max_tokens: int
    max_prompt_tokens: int | None

    def __post_init__(self) -> None:
        if self.context_tokens and self.max_tokens >= self.context_tokens:
            raise InputError(
                f"sampling.max_tokens: {self.max_tokens} leaves no room for a prompt, as the model "
                f"takes {self.context_tokens} tokens in all. Lower it."
            )

    def check(self, prompt: Prompt) -> None:
        opening = f"{prompt.place}: the prompt has {len(prompt.ids)} tokens"
        if self.max_prompt_tokens and len(prompt.ids) > self.max_prompt_tokens:
            raise _OverUsersLimit(
                f"{opening}, over data.max_prompt_tokens = {self.max_prompt_tokens}. "
                "Raise that to keep it."
            )
        if self.context_tokens and len(prompt.ids) + self.max_tokens > self.context_tokens:
            raise InputError(
                f"{opening}, too long for the model: with sampling.max_tokens = {self.max_tokens} "
                f"it must fit in {self.context_tokens}. Shorten it, lower sampling.max_tokens, or "
                f"skip such rows: data.max_prompt_tokens = {self.context_tokens - self.max_tokens}."
            )


class _OverUsersLimit(InputError):
    """The user asked for such rows to be skipped."""


class PromptSupply(ABC):
    """Its state is its position in the data."""

    @property
    @abstractmethod
    def skipped(self) -> int:
        """How many rows so far made no usable prompt."""

    @abstractmethod
    def take(self, count: int) -> list[Prompt]:
        """The next `count` prompts. A step that spans the end of an epoch is still full."""

    @abstractmethod
    def take_distinct(self, count: int) -> list[Prompt]:
        """Up to `count` prompts, from the first epoch only."""

    @abstractmethod
    def check_first(self, count: int) -> Prompt:
        """The first prompt. Raises what taking the first `count` would, and takes none."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Prompts(PromptSupply):
    """Hands out a data set's prompts, epoch after epoch.

    A row that makes no usable prompt is an error among the first ones taken, when stopping loses
    nothing. Later it is skipped and counted.
    """

    def __init__(
        self,
        rows: Rows,
        encoder: Encoder,
        finish: Callable[[Prompt, Source], Prompt],
        shuffle_seed: Seed,
        warn: Callable[[str], None],
        curriculum: Curriculum | None = None,
        first_index: int = 0,
    ) -> None:
        """`finish` gives a prompt its tools, and checks it. `first_index` is where `rows` start
        in their split."""
        self._skipped, self._curriculum, self._first_index = 0, curriculum, first_index
        self._encoder, self._finish, self._warn = encoder, finish, warn
        self._order = order_of(rows, shuffle_seed)
        self._most_skipped = max(2 * len(rows), _MOST_SKIPPED)
        self._position = 0  # rows passed so far, over all epochs

    @property
    def skipped(self) -> int:
        return self._skipped

    def take(self, count: int) -> list[Prompt]:
        return self._take(count, distinct=False)

    def take_distinct(self, count: int) -> list[Prompt]:
        return self._take(count, distinct=True)

    def check_first(self, count: int) -> Prompt:
        warn, self._warn = self._warn, lambda _text: None  # taking them for real will warn
        first = self.take(count)[0]
        self._position, self._skipped, self._warn = 0, 0, warn
        return first

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position, "skipped": self.skipped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position, self._skipped = state["position"], state["skipped"]

    def _take(self, count: int, distinct: bool) -> list[Prompt]:
        order, under_way, first_error = self._order, self._position > 0, None
        prompts: list[Prompt] = []
        order.skip_to(last_usable := self._position)
        while len(prompts) < count and (not distinct or order.in_first_epoch(self._position)):
            rows, index = order.at(self._position)
            self._position += 1
            if self._curriculum and self._curriculum.passes_over(self._first_index + index):
                last_usable = self._position
                continue
            try:
                prompts.append(self._prompt(rows, index))
                last_usable = self._position
            except InputError as error:
                if not under_way and not isinstance(error, _OverUsersLimit):
                    raise
                self._skipped += 1
                if self.skipped == self._position and not order.in_first_epoch(self._position):
                    raise InputError(f"No row is short enough. {error}") from None
                if self._position - last_usable >= self._most_skipped:
                    raise InputError(
                        f"None of the last {self._most_skipped:,} rows makes a prompt. {error}"
                    ) from None
                first_error = error if self.skipped == 1 else first_error
        if first_error:
            count_in = f"{self.skipped} of those taken" if distinct else "counted in skipped_rows"
            self._warn(f"{first_error} Such rows are left out ({count_in}).")
        return prompts

    def _prompt(self, rows: Rows, index: int) -> Prompt:
        row, place, source = rows[index], rows.place(index), rows.source(index)
        prompt = self._encoder.encode_row(source.formatter, row, place)
        prompt = replace(prompt, source=source.name, index=self._first_index + index)
        return self._finish(prompt, source)
