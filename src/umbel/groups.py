"""The records that pass from data to sampling to rewards to the objective."""

from dataclasses import dataclass, field
from typing import Any, Literal

Row = dict[str, Any]
Messages = list[dict[str, Any]]
Ending = Literal["eos", "stop", "length"]


@dataclass(frozen=True)
class Prompt:
    """What the model is given for one row of data."""

    row: Row
    place: str  # where the row came from, for messages: "train.jsonl, line 7"
    given: str | Messages  # as the user made it; rewards see this
    with_system: str | Messages  # the same with `data.system` added
    text: str  # exactly what the model reads
    ids: tuple[int, ...]


@dataclass(frozen=True)
class Completion:
    """One continuation of a prompt. The per-token fields are as long as `ids`."""

    ids: tuple[int, ...]  # with the end token, if one was sampled
    text: str
    ending: Ending
    trained_mask: tuple[bool, ...]
    sampler_logprobs: tuple[float, ...]
    entropy: float  # of the sampler's distribution, the mean over tokens

    @property
    def truncated(self) -> bool:
        return self.ending == "length"


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    completions: tuple[Completion, ...]


@dataclass(frozen=True)
class ScoredGroup(Group):
    """A group with a score per completion. `None` means not scored."""

    scores: tuple[float | None, ...]  # what is trained on
    raw_scores: tuple[float | None, ...]  # the same without normalising: comparable across steps
    rewards: dict[str, tuple[float | None, ...]]  # by name, before weighting
    extras: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # from `log_extra`


@dataclass(frozen=True)
class Round:
    """The groups sampled and scored together, and what their makers want logged."""

    groups: tuple[ScoredGroup, ...]
    metrics: dict[str, float]
