"""Compute prompts' keys and values once, into the KV cache."""

from collections.abc import Mapping
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from umbel.model.attention import kernels
from umbel.model.attention.paged import Pages, folded, unfolded
from umbel.model.attention.parts import Parts
from umbel.model.attention.spec import AttentionSpec, Reach
from umbel.model.attention.tree import Segment, Tree, bucketed_tokens
from umbel.model.packing import ROOT
from umbel.model.policy import Policy
from umbel.model.trie import Ids
from umbel.model.vision.placement import Piece
from umbel.native import attention as native
from umbel.native.attention import Span, Spans
from umbel.sampling.kv_cache import KVCache, Layer
from umbel.sampling.pages import PagePool
from umbel.sampling.regions import Regions
from umbel.system.transfers import upload

_READERS_AT_ONCE = 512  # of a root that a window hides in part


def prefill(policy: Policy, cache: KVCache, sequences: Mapping[int, Ids], root: Ids = ()) -> None:
    """`sequences` are the root alone, or else by request what follows `root`."""
    before = 0 if ROOT in sequences else cache.root_tokens
    for regions in cache.regions.values():
        if before > regions.shared_tokens:
            _copy_root(policy, regions, list(sequences), before)
    ids = [token_id for sequence in sequences.values() for token_id in sequence]
    if not ids:
        return
    positions = [before + n for sequence in sequences.values() for n in range(len(sequence))]
    table = on_device(policy, np.vstack([ids, positions]))
    backend = _PrefillAttention(policy, cache, sequences, before)
    inputs = {"input_ids": table[:1], "position_ids": table[1:]}
    starts = accumulate(map(len, sequences.values()), initial=0)
    pieces = (
        Piece(root + s, before, len(s), at)
        for s, at in zip(sequences.values(), starts, strict=False)
    )
    policy.hidden_states(inputs, backend, policy.placement(pieces, inputs))


def _copy_root(policy: Policy, regions: Regions, requests: list[int], root_tokens: int) -> None:
    root, pool = regions.root.pool, regions.prompts.pool
    positions, *places = np.hstack([pool.places(number, 0, root_tokens) for number in requests])
    if len(positions):
        sources = np.zeros_like(positions), positions - root.starts[ROOT]  # it has one page
        table = on_device(policy, np.vstack([*sources, *places]))
        pool.copy(root, table[:2], table[2:])


def on_device(policy: Policy, table: np.ndarray) -> Tensor:
    """table: [..., tokens]. Padding repeats the last token, and writes its keys again."""
    if policy.plan.bucketed_updates:
        count = table.shape[1]
        table = np.pad(table, [(0, 0), (0, bucketed_tokens(count) - count)], "edge")
    return upload(table, policy.model.device, torch.long)


class _PrefillAttention:
    def __init__(
        self, policy: Policy, cache: KVCache, sequences: Mapping[int, Ids], root_tokens: int
    ) -> None:
        self._plan, self._cache, self._root_tokens = policy.plan, cache, root_tokens
        bounds = list(pairwise(accumulate(map(len, sequences.values()), initial=0)))
        self._tree = Tree([Segment(a, b, b) for a, b in bounds], policy.plan, root_tokens)
        # For each reach: its pool, and the token, page and offset of each key that it keeps.
        self._kept: dict[Reach, tuple[PagePool, Tensor]] = {}
        for reach, regions in cache.regions.items():
            pool = (regions.root if ROOT in sequences else regions.prompts).pool
            places = []
            for owner, (start, end) in zip(sequences, bounds, strict=True):
                places.append(pool.places(owner, root_tokens, root_tokens + end - start))
                places[-1][0] += start - root_tokens
            if (table := np.hstack(places)).size:
                self._kept[reach] = pool, on_device(policy, table)
        self._spans: dict[Reach, Spans] = {}
        self._readers: dict[Reach, Pages | Parts] = {}
        cache.begin_pass()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        layer = self._cache.layer(query, key, value, spec)
        reach, root = layer.regions.reach, layer.regions.root.pool
        if layer.is_new and reach in self._kept:
            pool, table = self._kept[reach]
            keys, values = (each[0].transpose(0, 1)[table[0]] for each in (key, value))
            pool.write(layer.number, table[1:], keys, values, layer.flash)
        if not self._root_tokens or not root.layers:
            return self._tree.attend(query, key, value, spec)
        query, spec = self._tree.prepared(query, spec)
        if (library := self._plan.library(query)) and native.takes(query, value):
            if reach not in self._spans:
                first = root.starts[ROOT]
                span = Span(1, 0, 0, self._root_tokens - first, 0, query.shape[2], False, first)
                earliest = self._tree.earliest(spec.reach, query)
                self._spans[reach] = Spans([span, *self._tree.spans], earliest)
            sources = [(key, value), root.layers[layer.number]]
            options = spec.scale, spec.soft_cap, spec.sinks
            return self._spans[reach].attend(library, query, sources, *options)[0]
        own = self._tree.attend_with_logsumexp(query, key, value, spec)
        found = self._with_root(own, layer, query, spec)
        return kernels.with_sinks(found, spec.sinks)[0].to(query.dtype)

    def _with_root(
        self, own: kernels.Part, layer: Layer, query: Tensor, spec: AttentionSpec
    ) -> kernels.Part:
        reach, root = layer.regions.reach, layer.regions.root.pool
        if reach not in self._readers:
            self._readers[reach] = self._reader(root, query, self._tree.earliest(spec.reach, query))
        reader, (key, value) = self._readers[reach], root.layers[layer.number]
        if isinstance(reader, Parts):
            reader.attend_earlier(own, query, key, value, spec)
            return own
        queries = folded(query[0].transpose(0, 1), key.shape[1])
        found = reader.attend(queries, key, value, spec, layer.flash)
        output, logsumexp = (unfolded(each).transpose(0, 1)[None] for each in found)
        return kernels.merge(own, (output, logsumexp))

    def _reader(self, root: PagePool, query: Tensor, earliest: np.ndarray | None) -> Pages | Parts:
        """The root's page as a whole if every token sees all of it, and else masked tiles."""
        first, end, device = root.starts[ROOT], self._root_tokens, query.device
        if earliest is None or earliest.max() <= first:
            return Pages(upload([end - first], device), root.page_tokens)
        positions = torch.arange(first, first + root.page_tokens, device=device)
        there, parts = upload(earliest[:, None], device), Parts([], [])
        for start in range(0, len(earliest), _READERS_AT_ONCE):
            readers = slice(start, start + _READERS_AT_ONCE)
            if earliest[readers].min() < end:
                visible = (there[readers] <= positions) & (positions < end)
                mask = kernels.additive_mask(visible, query.dtype)[None, None]
                parts.earlier.append((readers, slice(None), mask))
        return parts
