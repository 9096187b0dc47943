"""The sampler that computes each prompt once, and keeps its batch full: continuous batching. An
episode keeps its keys between turns, and `turn_by_turn.py` is the reference implementation of that.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from umbel.config.schema import SamplingConfig
from umbel.groups import Group
from umbel.images import has_images, images_in
from umbel.model.attention.spec import reaches
from umbel.model.forwards import is_hooked
from umbel.model.packing import ROOT
from umbel.model.policy import Policy
from umbel.model.speedups import DecodeHooks
from umbel.model.trie import Ids, shared_length
from umbel.model.vision.placement import shift_after
from umbel.model.vision.tower import Tower
from umbel.sampling.decoder import Decoder
from umbel.sampling.engine import Request
from umbel.sampling.kv_cache import KVCache
from umbel.sampling.legs import episode_legs, legs
from umbel.sampling.observations import in_passes, prefill_observations
from umbel.sampling.prefill import prefill
from umbel.sampling.proposers import NgramProposer, Proposer
from umbel.sampling.recurrent_states import RecurrentStates
from umbel.sampling.scheduler import Scheduler
from umbel.sampling.sequences import SequenceBatch, SequenceState, rows_of
from umbel.sampling.shapes import DecodeShapes
from umbel.sampling.speculation import verify

_PREFILL_TOKENS = 4096  # in one pass, unless a single prompt is longer


class ObservedImage(Exception):
    """Images are read only as part of a prompt, so the episodes must go on turn by turn."""


class BuiltinEngine:
    def __init__(
        self,
        policy: Policy,
        tokenizer: Any,
        end_ids: Collection[int],
        shapes: DecodeShapes,
        eager: bool = False,
        proposer: Callable[[Sequence[SequenceState]], Proposer] = NgramProposer,
    ) -> None:
        """`eager` runs the model's Python at every step, whatever the plan says."""
        self._proposer = proposer
        self._policy, self._tokenizer, self._end_ids = policy, tokenizer, end_ids
        self._shapes, self._eager = shapes, eager or is_hooked(policy.model)

    def sample(self, requests: Sequence[Request], settings: SamplingConfig) -> list[Group]:
        sequences = SequenceBatch(requests, settings, self._tokenizer, self._end_ids)
        cut = episode_legs if any(request.episodes for request in requests) else legs
        for leg in cut(self._policy.rope, sequences):
            self._sample(leg, requests[0].trains, settings)
        return sequences.groups()

    def _sample(self, sequences: SequenceBatch, trains: bool, settings: SamplingConfig) -> None:
        shapes = replace(self._shapes, rows=min(self._shapes.rows, len(sequences.all)))
        if self._policy.plan.mixers and any(each.log for each in sequences.all):
            # What a row writes after its turn has ended would move its state for good.
            shapes = replace(shapes, decode_steps=1)
        trained = sequences.all if trains else []
        most_tokens = max(each.most_tokens for each in sequences.all)
        decoding = self._policy.speedups.decoding(shapes.rows, trained, most_tokens)
        with torch.inference_mode(), decoding as hooks:
            self._write(sequences, settings, shapes, hooks)

    def _write(
        self,
        sequences: SequenceBatch,
        settings: SamplingConfig,
        shapes: DecodeShapes,
        hooks: DecodeHooks,
    ) -> None:
        prompts = {sequence.request_number: sequence.prompt_ids[:-1] for sequence in sequences.all}
        model, plan = self._policy.model, self._policy.plan
        root = shared_length(list(prompts.values())) if plan.prefills_a_root else 0
        if tower := self._policy.tower:
            root = _with_images(tower, sequences, root)
        root_ids = sequences.all[0].prompt_ids[:root]
        cache = KVCache(sequences.all, root, shapes, plan, reaches(model.config))
        states = RecurrentStates(model.device, in_place=plan.cuda_graphs)
        decoder = Decoder(self._policy, cache, states, settings, shapes, self._eager)
        self._prefill(cache, states, {ROOT: root_ids}, hooks)
        scheduler = Scheduler(sequences.all, shapes.rows, sequences.longest)
        is_sharing = plan.shared_rows and shapes.are_free
        propose = self._proposer(sequences.all) if plan.speculation and shapes.are_free else None
        while scheduler.fill():
            begun, rows = scheduler.begun, rows_of(scheduler.active, is_sharing)
            rooms = {first: min(map(sequences.room, row)) for first, row in rows.items()}
            tokens = min(shapes.decode_steps, *rooms.values())
            guesses = propose({each: room - 1 for each, room in rooms.items()}) if propose else {}
            most = tokens + max(map(len, guesses.values()), default=0)
            new = {n: prompts[n][root:] for n in cache.hold(begun, len(rows), most)}
            states.keep_only([*cache.requests, *begun])
            self._prefill(cache, states, new, hooks, root_ids)
            self._observe(cache, states, [each for each in begun if each.unread], hooks, is_sharing)
            hooks.before_tokens([(row, 1 + len(guesses.get(row[0], ()))) for row in rows.values()])
            if guesses:
                for each, chosen in verify(self._policy, cache, rows, guesses, settings).items():
                    sequences.take([each], chosen[None])
                hooks.after_guesses()
            else:
                sequences.take(*decoder.decode(rows, tokens))
            states.park(scheduler.advance(tokens))

    def _observe(
        self,
        cache: KVCache,
        states: RecurrentStates,
        sequences: Sequence[SequenceState],
        hooks: DecodeHooks,
        is_sharing: bool,
    ) -> None:
        if self._policy.tower and any(has_images(each.unread_ids) for each in sequences):
            raise ObservedImage
        rows = rows_of(sequences, is_sharing)
        for some in in_passes(list(rows), _PREFILL_TOKENS):
            hooks.before_tokens([(rows[each], len(ids)) for each, ids in some.items()])
            with self._policy.mixers.following(states.observing(some)):
                prefill_observations(self._policy, cache, some)
        copied = {other: first for first, row in rows.items() for other in row[1:]}
        cache.copy([(first, other, other.unread) for other, first in copied.items()])
        states.copy(copied)
        for other in copied:
            other.unread = 0

    def _prefill(
        self,
        cache: KVCache,
        states: RecurrentStates,
        sequences: dict[int, Ids],
        hooks: DecodeHooks,
        root: Ids = (),
    ) -> None:
        together = max(1, _PREFILL_TOKENS // max([1, *map(len, sequences.values())]))
        for start in range(0, len(sequences), together):
            some = dict(list(sequences.items())[start : start + together])
            hooks.before_prefill(some)
            with self._policy.mixers.following(states.prefilling(some)):
                prefill(self._policy, cache, some, root)


def _with_images(tower: Tower, sequences: SequenceBatch, root: int) -> int:
    """Give each sequence its shift. Returns the root, or 0 if an image after it attends both ways:
    that needs all its keys in one pass."""
    for sequence in sequences.all:
        sequence.shift = shift_after(tower, sequence.prompt_ids)
    later = (image for each in sequences.all for image in images_in(each.prompt_ids[root:]))
    return 0 if any(tower.layout(image).both_ways for image in later) else root
