"""What every sampling engine does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from umbel.config.schema import SamplingConfig
from umbel.groups import Group, Prompt


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    count: int
    # With a completion's index, this decides its random numbers. `None` takes the likeliest token.
    key: tuple[int, ...] | None
    greedy: int = 0  # how many of the completions, the last ones, take the likeliest token anyway
    trains: bool = False  # whether an update on the completions follows, at the same weights


class Engine(Protocol):
    def sample(self, requests: Sequence[Request], settings: SamplingConfig) -> list[Group]:
        """A group for each request, in order, from the model's current weights."""
