"""Attention over a prefix tree whose tokens are laid out depth first in one row."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from umbel.model import kernels, varlen
from umbel.native.attention import Span, Spans, attention_library
from umbel.native.library import Library


class Segment(NamedTuple):
    """Tokens `start:end`. Their descendants are the tokens `end:subtree_end`."""

    start: int
    end: int
    subtree_end: int


class Tree:
    """Each token sees its own segment up to itself, and the whole of every ancestor."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        filled = [segment for segment in segments if segment.end > segment.start]
        self._filled = filled
        self.spans = [
            Span(0, 0, start, end - start, start, last, True) for start, end, last in filled
        ]
        self._plan: varlen.Plan | None = None
        # Neighbours of one length form a batch without a copy: (tokens, how many segments).
        self.causal_parts: list[tuple[slice, int]] = []
        for start, end, _ in filled:
            first, count = start, 1
            if self.causal_parts:
                tokens, before = self.causal_parts[-1]
                if tokens.stop - tokens.start == before * (end - start):
                    first, count = tokens.start, before + 1
                    self.causal_parts.pop()
            self.causal_parts.append((slice(first, end), count))
        # (the descendants, the ancestor they read)
        self.ancestor_parts = [
            (slice(end, subtree_end), slice(start, end))
            for start, end, subtree_end in filled
            if subtree_end > end
        ]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # query: [1, heads, tokens, width]; key, value: [1, key heads, tokens, width]
        if library := attention_library(query, value):
            return _SpanAttention.apply(query, key, value, library, self._table, scale)
        return _TreeAttention.apply(query, key, value, self, scale)

    @cached_property
    def _table(self) -> Spans:
        return Spans(self.spans)

    def plan(self, query: Tensor, value: Tensor) -> varlen.Plan | None:
        """For kernels that take all segments at once, where there are such."""
        if not varlen.applies(query, value):
            return None
        self._plan = self._plan or varlen.Plan(self._filled, query.device)
        return self._plan

    def attend_with_logsumexp(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """The same in fp32 and without a gradient, so that it can be merged with more keys."""
        if plan := self.plan(query, value):
            found = plan.attend(_by_token(query), _by_token(key), _by_token(value), scale)
            return found[0].transpose(0, 1)[None], found[1][None]
        output = _token_major((*query.shape[:3], value.shape[3]), query)
        logsumexp = _token_major(query.shape[:3], query)
        for tokens, count in self.causal_parts:
            q, k, v = (_batched(each, tokens, count) for each in (query, key, value))
            part_output, part_logsumexp = kernels.attend(q, k, v, scale, causal=True)
            _batched(output, tokens, count).copy_(part_output)
            _batched(logsumexp, tokens, count).copy_(part_logsumexp)
        for readers, read in self.ancestor_parts:
            so_far = output[:, :, readers], logsumexp[:, :, readers]
            more = kernels.attend(query[:, :, readers], key[:, :, read], value[:, :, read], scale)
            output[:, :, readers], logsumexp[:, :, readers] = kernels.merge(so_far, more)
        return output, logsumexp


class _SpanAttention(torch.autograd.Function):
    """The whole tree in one call of a C kernel. `_TreeAttention` is its twin."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        library: Library,
        spans: Spans,
        scale: float,
    ) -> Tensor:
        found = spans.attend(library, query, [(key, value)], scale)
        ctx.save_for_backward(query, key, value, *found)
        ctx.library, ctx.spans, ctx.scale = library, spans, scale
        return found[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, logsumexp = ctx.saved_tensors
        grads = ctx.spans.attend_backward(ctx.library, grad, inputs, (output, logsumexp), ctx.scale)
        return *grads, None, None, None


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: Tree, scale: float
    ) -> Tensor:
        output, logsumexp = tree.attend_with_logsumexp(query, key, value, scale)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, logsumexp)
        ctx.tree, ctx.scale = tree, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Given the merged output and log-sum-exp, each part's ordinary backward pass yields
        # exactly that part's share of the gradient.
        query, key, value, output, logsumexp = ctx.saved_tensors
        if plan := ctx.tree.plan(query, value):
            tensors = map(_by_token, (grad, query, key, value, output))
            grads = plan.attend_backward(*tensors, logsumexp[0], ctx.scale)
            return *(each.transpose(0, 1)[None].to(query.dtype) for each in grads), None, None
        # With shared heads the CPU's kernel would have too few tasks for its threads.
        inputs = query, kernels.repeat_heads(key, query), kernels.repeat_heads(value, query)
        sums = [_token_major(each.shape, each) for each in inputs]
        for tokens, count in ctx.tree.causal_parts:
            g, q, k, v, o, lse = (
                _batched(each, tokens, count) for each in (grad, *inputs, output, logsumexp)
            )
            shares = kernels.attend_backward(g, q, k, v, o, lse, ctx.scale, True)
            for total, share in zip(sums, shares, strict=True):
                _batched(total, tokens, count).copy_(share)
        for readers, read in ctx.tree.ancestor_parts:
            shares = kernels.attend_backward(
                grad[:, :, readers],
                query[:, :, readers],
                inputs[1][:, :, read],
                inputs[2][:, :, read],
                output[:, :, readers],
                logsumexp[:, :, readers],
                ctx.scale,
                False,
            )
            for total, share, tokens in zip(sums, shares, (readers, read, read), strict=True):
                total[:, :, tokens] += share
        grad_key, grad_value = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in sums[1:])
        return *(each.to(query.dtype) for each in (sums[0], grad_key, grad_value)), None, None


def _by_token(tensor: Tensor) -> Tensor:
    """A view of [1, heads, tokens, width] as [tokens, heads, width]."""
    return tensor[0].transpose(0, 1)


def _batched(tensor: Tensor, tokens: slice, count: int) -> Tensor:
    """A view of [1, heads, tokens, ...] as [count, heads, tokens / count, ...]."""
    return tensor[0, :, tokens].unflatten(1, (count, -1)).transpose(0, 1)


def _token_major(shape: Sequence[int], like: Tensor) -> Tensor:
    """An empty fp32 [1, heads, tokens, ...], stored by token as the model's layers want it."""
    batch, heads, tokens, *rest = shape
    return like.new_empty((batch, tokens, heads, *rest), dtype=torch.float32).transpose(1, 2)
