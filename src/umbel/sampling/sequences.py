"""Completions while they are being written: their tokens so far, and when they end."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from umbel.config.schema import SamplingConfig
from umbel.errors import TrainingError
from umbel.groups import Completion, Ending, Group
from umbel.model.buckets import power_of_two
from umbel.model.special_tokens import visible_text
from umbel.native.library import Library
from umbel.sampling.engine import Request
from umbel.sampling.episodes import EpisodeLog, logs_of
from umbel.sampling.sampler import choose_tokens
from umbel.system.randomness import keyed
from umbel.system.transfers import upload


class SequenceState:
    def __init__(
        self, request: Request, number: int, index: int, max_tokens: int, log: EpisodeLog | None
    ) -> None:
        self.request_number, self.log = number, log
        self.prompt_ids = request.prompt.ids
        self.ids: list[int] = []  # an episode's have its observations too
        # These three are of the turn at hand, which is `ids[turn_start:]`.
        self.logprobs: list[float] = []
        self.entropies: list[float] = []
        self.ending: Ending | None = None
        self.unread = 0  # how many tokens before the last are not yet in the KV cache
        self.turn_start = self._observed = 0
        self.shift = 0  # of its positions from their places, after the images in its prompt
        self._is_over = False
        own = request.continuation(index, max_tokens)
        self.turn_end = own.max_tokens
        self.most_tokens = log.most_tokens if log else own.max_tokens  # of `ids`
        self.uniforms = (
            np.full(own.max_tokens, -1.0)
            if request.key is None or request.is_greedy(index)
            else keyed(*request.key, own.index).random(own.drawn + own.max_tokens)[own.drawn :]
        )
        if log:
            self.resume()

    def resume(self) -> None:
        """Wait for an episode's observation, and begin its next turn if it has one."""
        assert self.log is not None
        room, before = self.log.wait(), len(self.ids)
        self.ids += self.log.ids[before:]
        self._is_over = not room
        if room:
            self.unread += len(self.ids) - before
            self.turn_start, self.turn_end = len(self.ids), len(self.ids) + room
            self._observed = len(self.ids) - self.log.drawn
            self.logprobs, self.entropies, self.ending = [], [], None

    @property
    def is_done(self) -> bool:
        return self._is_over if self.log else self.ending is not None

    @property
    def drawn(self) -> int:
        """How many of `uniforms` are spent."""
        return len(self.ids) - self._observed

    @property
    def room(self) -> int:
        """How many more tokens it may sample in this turn."""
        return self.turn_end - len(self.ids)

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.ids)

    @property
    def most_length(self) -> int:
        return len(self.prompt_ids) + self.most_tokens

    @property
    def held(self) -> int:
        """The position of the first token that is not in the KV cache. Only a decode step reads
        the last one."""
        return self.length - 1 - self.unread

    @property
    def unread_ids(self) -> tuple[int, ...]:
        return (self.prompt_ids[-1], *self.ids)[-1 - self.unread : -1]

    @property
    def last_id(self) -> int:
        return self.ids[-1] if self.ids else self.prompt_ids[-1]


Rows = Mapping[SequenceState, Sequence[SequenceState]]  # each row's first sequence, and all of them


def rows_of(sequences: Sequence[SequenceState], is_sharing: bool) -> Rows:
    """If they are sharing, those of a group that have the same tokens so far are in one row."""
    alike: dict[Hashable, list[SequenceState]] = {}
    for each in sequences:
        key = (each.request_number, each.unread, *each.ids) if is_sharing else each
        alike.setdefault(key, []).append(each)
    return {row[0]: row for row in alike.values()}


def choice_inputs(
    sequences: Sequence[SequenceState], tokens: int, settings: SamplingConfig
) -> dict[str, np.ndarray]:
    """What choosing their next tokens takes besides logits: `uniforms`, [tokens, sequences], and
    for a repetition penalty `seen_ids`, [sequences, many], whose first columns are room for those
    tokens."""
    uniforms = np.zeros((tokens, len(sequences)), np.float32)
    for row, sequence in enumerate(sequences):
        coming = sequence.uniforms[sequence.drawn :][:tokens]
        uniforms[: len(coming), row] = coming
    if "repetition_penalty" not in settings.filters:
        return {"uniforms": uniforms}
    longest = max(sequence.most_length for sequence in sequences)
    seen_ids = np.empty((len(sequences), power_of_two(tokens + longest)), np.int64)
    for seen, sequence in zip(seen_ids, sequences, strict=True):
        ids = [*sequence.prompt_ids, *sequence.ids]
        seen[: -len(ids)], seen[-len(ids) :] = ids[0], ids
    return {"uniforms": uniforms, "seen_ids": seen_ids}


class SequenceBatch:
    """Every completion of some requests. An engine feeds it logits until all have ended."""

    def __init__(
        self,
        requests: Sequence[Request],
        settings: SamplingConfig,
        tokenizer: Any,
        end_ids: Collection[int],
    ) -> None:
        self.all = [
            SequenceState(request, number, index, settings.max_tokens, log)
            for number, request in enumerate(requests)
            for index, log in enumerate(
                logs_of(request, settings.max_tokens) or [None] * request.count
            )
        ]
        self.longest = math.inf  # a sequence that outgrows this is left for another batch
        self._requests, self._settings = requests, settings
        self._tokenizer, self._end_ids = tokenizer, end_ids

    def room(self, sequence: SequenceState) -> int:
        """How many more tokens it may sample in this turn and batch."""
        return int(min(sequence.room, self.longest + 1 - sequence.length))

    def advance(
        self,
        sequences: Sequence[SequenceState],
        logits: Tensor,
        library: Library | None,
        banned_id: int | None = None,
    ) -> None:
        """Add a token to each of `sequences`. logits: [sequences, vocabulary]."""
        arrays = choice_inputs(sequences, 1, self._settings)
        inputs = {name: upload(array, logits.device) for name, array in arrays.items()}
        token_ids, *more = choose_tokens(
            logits,
            inputs["uniforms"][0],
            inputs.get("seen_ids"),
            self._settings,
            library,
            banned_id,
        )
        self.take(sequences, torch.stack([token_ids.float(), *more], 1)[:, None])

    def take(self, sequences: Sequence[SequenceState], chosen: Tensor) -> None:
        """chosen: [sequences, tokens, 3], each token's id, log-prob and entropy. What a row wrote
        after its end is dropped. An episode's tool starts as soon as its turn has ended."""
        for sequence, tokens in zip(sequences, chosen.tolist(), strict=True):
            for token_id, logprob, entropy in tokens:
                if math.isnan(logprob):
                    raise TrainingError(
                        "The model's logits are not numbers. If it has been training, lower "
                        "optimizer.learning_rate; if it runs in float16, use bfloat16 or float32."
                    )
                sequence.ids.append(int(token_id))
                sequence.logprobs.append(logprob)
                sequence.entropies.append(entropy)
                sequence.ending = self._ending(sequence)
                if sequence.ending:
                    break
            if sequence.ending and sequence.log:
                sequence.log.add(self._turn(sequence))

    def groups(self) -> list[Group]:
        completions = (each.log.completion() if each.log else self._turn(each) for each in self.all)
        return [Group(r.prompt, tuple(islice(completions, r.count))) for r in self._requests]

    def _ending(self, sequence: SequenceState) -> Ending | None:
        ids, stops = sequence.ids, self._settings.stop
        if ids[-1] in self._end_ids:
            return "eos"
        if stops and has_stopped(ids[sequence.turn_start :], stops, self._tokenizer):
            return "stop"
        return None if sequence.room else "length"

    def _turn(self, sequence: SequenceState) -> Completion:
        assert sequence.ending is not None
        ids = tuple(sequence.ids[sequence.turn_start :])
        return Completion(
            ids=ids,
            text=text_of(ids, sequence.ending, self._tokenizer),
            ending=sequence.ending,
            trained_mask=(True,) * len(ids),
            sampler_logprobs=tuple(sequence.logprobs),
            entropy=fmean(sequence.entropies),
        )


def has_stopped(ids: list[int], stops: Sequence[str], tokenizer: Any) -> bool:
    """Whether one of `stops` is in their last few tokens."""
    # A token holds at least a byte; one more keeps the space that a first token may lose.
    count = max(len(stop.encode()) for stop in stops) + 1
    tail = tokenizer.decode(ids[-count:], clean_up_tokenization_spaces=False)
    return any(stop in tail for stop in stops)


def text_of(ids: Sequence[int], ending: Ending, tokenizer: Any) -> str:
    """What rewards read, whichever engine sampled it."""
    return visible_text(ids[:-1] if ending == "eos" else ids, tokenizer)
