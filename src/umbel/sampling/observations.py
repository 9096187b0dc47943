"""Prefill what episodes read between their turns, after all that the KV cache holds of them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from umbel.model.attention import kernels
from umbel.model.attention.interface import AttentionBackend
from umbel.model.attention.paged import Pages, folded, unfolded
from umbel.model.attention.spec import AttentionSpec, Reach
from umbel.model.attention.tree import Segment, Tree
from umbel.model.buckets import bucket, pieces
from umbel.model.policy import Policy
from umbel.model.trie import Ids
from umbel.native import attention as native
from umbel.native.attention import Span, Spans
from umbel.sampling.kv_cache import KVCache, Layer
from umbel.sampling.pages import PagePool
from umbel.sampling.prefill import on_device
from umbel.sampling.regions import Past
from umbel.sampling.sequences import SequenceState
from umbel.system.transfers import upload

Observations = Mapping[SequenceState, Ids]  # the next tokens of each that the cache lacks


def in_passes(sequences: Sequence[SequenceState], most_tokens: int) -> Iterator[Observations]:
    """All that they have not read, similar lengths together. Each must be read before the next."""
    while behind := sorted((each for each in sequences if each.unread), key=lambda s: -s.unread):
        together = max(1, most_tokens // behind[0].unread)
        some = sorted(behind[:together], key=lambda each: each.request_number)
        yield {each: each.unread_ids[:most_tokens] for each in some}


def prefill_observations(policy: Policy, cache: KVCache, observations: Observations) -> None:
    policy.hidden_states(*continuing_pass(policy, cache, observations))
    for sequence, read in observations.items():
        sequence.unread -= len(read)


def continuing_pass(
    policy: Policy, cache: KVCache, observations: Observations
) -> tuple[dict[str, Tensor], AttentionBackend]:
    """The inputs and the attention of a pass that reads these end to end, and keeps their keys."""
    ids = [token_id for each in observations.values() for token_id in each]
    positions = [s.held + s.shift + n for s, each in observations.items() for n in range(len(each))]
    table = on_device(policy, np.vstack([ids, positions]))
    inputs = {"input_ids": table[:1], "position_ids": table[1:]}
    return inputs, _ObservationAttention(policy, cache, observations)


class _Reading(NamedTuple):
    """How a pass reads one region, with each owner's pages copied into one long page."""

    pool: PagePool
    numbers: Tensor  # [owners, most pages], in the pool
    pages: Pages
    readers: Tensor  # [owners * seats]: a token
    results: Tensor  # [tokens]: its place among `readers`
    empty: Tensor  # [tokens]: those that see no key

    def attend(self, query: Tensor, layer: Layer, spec: AttentionSpec) -> kernels.Part:
        # query: [1, heads, tokens, width]
        key, value = (
            each.transpose(1, 2)[self.numbers].flatten(1, 2).transpose(1, 2)
            for each in self.pool.layers[layer.number]
        )
        queries = folded(query[0].transpose(0, 1), key.shape[1]).index_select(0, self.readers)
        found = self.pages.attend(queries, key, value, spec, layer.flash)
        output, logsumexp = (
            unfolded(each.index_select(0, self.results)).transpose(0, 1)[None] for each in found
        )
        return output, logsumexp.masked_fill(self.empty, -torch.inf)


class _ObservationAttention:
    """A token sees its observation up to itself, and its episode's, prompt's and root's pages."""

    def __init__(self, policy: Policy, cache: KVCache, observations: Observations) -> None:
        self._plan, self._cache, self._sequences = policy.plan, cache, list(observations)
        self._bounds = list(pairwise(accumulate(map(len, observations.values()), initial=0)))
        segments = [Segment(start, end, end) for start, end in self._bounds]
        self._tree = Tree(segments, policy.plan, [each.held for each in observations])
        self._kept: dict[Reach, Tensor] = {}  # the token, page and offset of each key
        for reach, regions in cache.regions.items():
            places = np.hstack(
                [
                    regions.completions.pool.places(each, each.held, each.held + len(ids))
                    for each, ids in observations.items()
                ]
            )
            places[0] = np.arange(places.shape[1])
            self._kept[reach] = on_device(policy, places)
        self._spans: dict[Reach, Spans] = {}
        self._readings: dict[Reach, list[_Reading]] = {}
        cache.begin_pass()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        regions, number, is_new, flash = layer = self._cache.layer(query, key, value, spec)
        reach = regions.reach
        if is_new:
            table = self._kept[reach]
            keys, values = (each[0].transpose(0, 1)[table[0]] for each in (key, value))
            regions.completions.pool.write(number, table[1:], keys, values, flash)
        query, spec = self._tree.prepared(query, spec)
        if (library := self._plan.library(query)) and native.takes(query, value):
            if reach not in self._spans:
                spans = [*self._tree.spans, *self._past_spans(regions.pasts(self._sequences))]
                self._spans[reach] = Spans(spans, self._tree.earliest(spec.reach, query))
            sources = [(key, value), *(region.pool.layers[number] for region in regions.read)]
            options = spec.scale, spec.soft_cap, spec.sinks
            return self._spans[reach].attend(library, query, sources, *options)[0]
        if reach not in self._readings:
            earliest = self._tree.earliest(spec.reach, query)
            each = (self._reading(past, query, earliest) for past in regions.pasts(self._sequences))
            self._readings[reach] = [*filter(None, each)]
        found = self._tree.attend_with_logsumexp(query, key, value, spec)
        for reading in self._readings[reach]:
            found = kernels.merge(found, reading.attend(query, layer, spec))
        return kernels.with_sinks(found, spec.sinks)[0].to(query.dtype)

    def _past_spans(self, pasts: Sequence[Past]) -> Iterator[Span]:
        for source, (region, owners, ends) in enumerate(pasts, 1):
            readers = zip(owners, ends, self._bounds, strict=True)
            for (owner, end), run in groupby(readers, key=lambda each: each[:2]):
                bounds = [each[2] for each in run]
                length = end - region.pool.starts[owner]
                yield from region.spans_of(source, owner, length, bounds[0][0], bounds[-1][1])

    def _reading(self, past: Past, query: Tensor, earliest: np.ndarray | None) -> _Reading | None:
        pool, count = past.region.pool, query.shape[2]
        tokens = defaultdict[Hashable, list[int]](list)
        for owner, bounds in zip(past.owners, self._bounds, strict=True):
            tokens[owner] += range(*bounds)
        ends = dict(zip(past.owners, past.ends, strict=True))
        starts = np.array([pool.starts[owner] for owner in tokens])
        lengths = np.array([ends[owner] for owner in tokens]) - starts
        padded = bucket if self._plan.bucketed_updates else int
        most_pages = padded(max(1, pieces(int(lengths.max()), pool.page_tokens)))
        numbers = np.zeros((len(tokens), most_pages), np.int64)
        readers = np.zeros((len(tokens), padded(max(map(len, tokens.values())))), np.int64)
        results = np.zeros(count, np.int64)
        for row, (owner, own) in enumerate(tokens.items()):
            pages = pool.pages[owner][:most_pages]
            numbers[row, : len(pages)], readers[row, : len(own)] = pages, own
            results[own] = row * readers.shape[1] + np.arange(len(own))
        size = most_pages * pool.page_tokens
        seen_from = readers * 0 if earliest is None else earliest[readers]
        firsts = (seen_from - starts[:, None]).clip(0, size)
        empty = (firsts >= lengths[:, None]).ravel()[results]
        if empty.all():
            return None
        device = query.device
        seen = Pages(
            upload(lengths, device), size, upload(firsts, device) if firsts.any() else None
        )
        tables = (upload(each, device) for each in (readers.ravel(), results, empty))
        return _Reading(pool, upload(numbers, device), seen, *tables)
