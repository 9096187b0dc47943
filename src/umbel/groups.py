"""The records that pass from data to sampling to rewards to the objective."""

from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Literal

Row = dict[str, Any]
Messages = list[dict[str, Any]]
Ending = Literal["eos", "stop", "length"]
# A turn without a call; the environment's word; the limits; the environment's own failure.
EpisodeEnding = Literal["answer", "done", "max_turns", "max_tokens", "error"]


@dataclass(frozen=True)
class Prompt:
    """What the model is given for one row of data."""

    row: Row
    place: str  # where the row came from, for messages: "train.jsonl, line 7"
    given: str | Messages  # as the user made it; rewards see this
    with_system: str | Messages  # the same with `data.system` added
    text: str  # exactly what the model reads
    ids: tuple[int, ...]
    source: str | None = None  # the `name` of the source that the row is from
    environment: str | None = None  # the config key of the one that makes its completions episodes
    tools: tuple[dict[str, Any], ...] = ()  # the JSON schemas of those that the model may call
    rewards: tuple[str, ...] | None = None  # the names of those that score it, if not all do
    target: Messages | None = None  # for a warm start: the turns that follow it in the data
    trains_own_turns: bool = False  # a warm start also trains on the assistant turns within it
    index: int = 0  # of its row, among those of its split

    def is_scored_by(self, reward: str) -> bool:
        return self.rewards is None or reward in self.rewards


@dataclass(frozen=True)
class Transcript:
    """What happened in an episode."""

    messages: Messages  # all after the prompt: the model's turns and the observations
    ending: EpisodeEnding
    turns: int  # the model's
    calls: tuple[tuple[str, bool], ...]  # each tool call's name, and whether it failed
    opening_tokens: int = 0  # the first of the completion's ids, if its prompt is not its group's
    opening: str = ""  # what `reset` added to the prompt, in that case
    rewards: dict[str, float | None] = field(default_factory=dict)  # the environment's own
    tools: tuple[str, ...] = ()  # the names of those on offer
    texts: tuple[str, ...] = ()  # each of the model's turns as it wrote it, before any parsing


@dataclass(frozen=True)
class Completion:
    """One continuation of a prompt, or a whole episode after it. The per-token fields are as long
    as `ids`. An observation's tokens are false in `trained_mask`, and have a log-prob of 0."""

    ids: tuple[int, ...]  # with the end token, if one was sampled
    text: str  # of an episode, the final answer
    ending: Ending
    trained_mask: tuple[bool, ...]
    sampler_logprobs: tuple[float, ...]  # empty, and no entropy, if it came with the data
    entropy: float | None  # of the sampler's distribution, the mean over sampled tokens
    transcript: Transcript | None = None  # of an episode

    @property
    def truncated(self) -> bool:
        return self.ending == "length"

    @property
    def sampled_ids(self) -> tuple[int, ...]:
        """`ids` without the observations. A length is the number of these."""
        return self.ids if all(self.trained_mask) else tuple(compress(self.ids, self.trained_mask))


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
    greedy: tuple[str, float | None] | None = None  # held out: the likeliest text and its score
    greedy_transcript: Transcript | None = None
    # Held out: this prompt's values of each measure, by which two models are paired.
    measures: dict[str, list[float]] = field(default_factory=dict)
    weights_step: int | None = None  # under a lag: the step after which its sampler got its weights

    def part(self, kept: slice) -> "ScoredGroup":
        """The same with only some of its completions."""
        return replace(
            self,
            completions=self.completions[kept],
            scores=self.scores[kept],
            raw_scores=self.raw_scores[kept],
            rewards={name: scores[kept] for name, scores in self.rewards.items()},
            extras={name: values[kept] for name, values in self.extras.items()},
        )


@dataclass(frozen=True)
class RolloutBatch:
    """The groups sampled and scored together, and what their makers want logged."""

    groups: tuple[ScoredGroup, ...]
    metrics: dict[str, float]
    replaced: tuple[ScoredGroup, ...] = ()  # sampled too, but not trained on
