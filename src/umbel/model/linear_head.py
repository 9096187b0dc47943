"""Log-probs from a head that is one linear layer, a block of the vocabulary at a time.

Cut this way, a block's logits stay in the processor's cache, and each row of the weight's gradient
is written once. Cut by tokens, every chunk makes a gradient the size of the whole weight.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from umbel.native import softmax
from umbel.native.library import Library

_LOGITS_AT_ONCE = {"cpu": 2**20}
_LOGITS_AT_ONCE_ELSEWHERE = 2**25
_LOGITS_KEPT = {"cpu": 2**26}  # for the backward pass, which computes the rest again


def linear_logprobs(
    hidden: Tensor, weight: Tensor, target_ids: Tensor, temperature: float, library: Library | None
) -> Tensor:
    """hidden: [tokens, hidden]; weight: [vocabulary, hidden]; the result: [tokens], fp32."""
    has_backward = torch.is_grad_enabled()
    return _LinearLogprobs.apply(hidden, weight, target_ids, temperature, library, has_backward)


class _LinearLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        target_ids: Tensor,
        temperature: float,
        library: Library | None,
        has_backward: bool,
    ) -> Tensor:
        chosen, sums = hidden.new_zeros(len(hidden), dtype=torch.float32), []
        room = _LOGITS_KEPT.get(hidden.device.type, 0) if has_backward else 0
        kept = []
        for rows in _blocks(hidden, weight):
            logits = hidden @ weight[rows].T
            column, inside = _within(target_ids - rows.start, logits)
            chosen = torch.where(inside, logits.gather(1, column)[:, 0], chosen)
            sums.append(_logsumexp(library, logits, temperature))
            if (room := room - logits.numel()) >= 0:
                kept.append(logits)
        logsumexp = torch.stack(sums).logsumexp(0)
        ctx.save_for_backward(hidden, weight, target_ids, logsumexp, *kept)
        ctx.temperature, ctx.library = temperature, library
        return chosen / temperature - logsumexp

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, target_ids, logsumexp, *kept = ctx.saved_tensors
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        factor = grad / ctx.temperature
        for number, rows in enumerate(_blocks(hidden, weight)):
            logits = kept[number] if number < len(kept) else hidden @ weight[rows].T
            columns = target_ids - rows.start
            grad_logits = _gradient(
                ctx.library, logits, ctx.temperature, logsumexp, factor, columns
            )
            grad_hidden += grad_logits @ weight[rows]
            if grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[rows])
        return grad_hidden.to(hidden.dtype), grad_weight, None, None, None, None


def _blocks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    """Each block's rows of the weight."""
    at_once = _LOGITS_AT_ONCE.get(hidden.device.type, _LOGITS_AT_ONCE_ELSEWHERE)
    size = max(1, at_once // len(hidden) // 128) * 128
    return (slice(start, start + size) for start in range(0, len(weight), size))


def _within(columns: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest columns that `logits` has [tokens, 1], and which are the real ones [tokens]."""
    nearest = columns.clamp(0, logits.shape[1] - 1)
    return nearest[:, None], nearest == columns


def _logsumexp(library: Library | None, logits: Tensor, temperature: float) -> Tensor:
    if library:
        return softmax.logsumexp(library, logits, temperature)
    largest = logits.amax(1).float() / temperature
    return _exponentials(logits, temperature, largest).sum(1).log_() + largest


def _gradient(
    library: Library | None,
    logits: Tensor,
    temperature: float,
    logsumexp: Tensor,
    factor: Tensor,
    columns: Tensor,
) -> Tensor:
    """factor * (one-hot - softmax)"""
    if library:
        return softmax.logits_gradient(library, logits, temperature, logsumexp, factor, columns)
    column, inside = _within(columns, logits)
    grad = _exponentials(logits, temperature, logsumexp).mul_(-factor[:, None])
    return grad.scatter_add_(1, column, (factor * inside)[:, None]).to(logits.dtype)


def _exponentials(logits: Tensor, temperature: float, offset: Tensor) -> Tensor:
    """exp(logits / temperature - offset), in fp32."""
    return torch.add(-offset[:, None], logits, alpha=1 / temperature).exp_()
