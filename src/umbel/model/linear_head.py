"""Log-probs from a head that is one linear layer, a block of the vocabulary at a time.

Cut this way, a block's logits stay in the processor's cache, and each row of the weight's gradient
is written once. Cut by tokens, every chunk makes a gradient the size of the whole weight.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_LOGITS_AT_ONCE = {"cpu": 2**20}
_LOGITS_AT_ONCE_ELSEWHERE = 2**25
_LOGITS_KEPT = {"cpu": 2**26}  # for the backward pass, which computes the rest again


def linear_logprobs(
    hidden: Tensor, weight: Tensor, target_ids: Tensor, temperature: float
) -> Tensor:
    """hidden: [tokens, hidden]; weight: [vocabulary, hidden]; the result: [tokens], fp32."""
    return _LinearLogprobs.apply(hidden, weight, target_ids, temperature, torch.is_grad_enabled())


class _LinearLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        target_ids: Tensor,
        temperature: float,
        has_backward: bool,
    ) -> Tensor:
        chosen, sums = hidden.new_zeros(len(hidden), dtype=torch.float32), []
        room = _LOGITS_KEPT.get(hidden.device.type, 0) if has_backward else 0
        kept = []
        for rows, column, inside in _blocks(hidden, weight, target_ids):
            logits = _logits(hidden, weight[rows], temperature)
            chosen = torch.where(inside, logits.gather(1, column)[:, 0], chosen)
            largest, weights = _exponentiate(logits)
            sums.append(weights.sum(1).log_() + largest)
            if (room := room - weights.numel()) >= 0:
                kept += [largest, weights]
        logsumexp = torch.stack(sums).logsumexp(0)
        ctx.save_for_backward(hidden, weight, target_ids, logsumexp, *kept)
        ctx.temperature = temperature
        return chosen - logsumexp

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, target_ids, logsumexp, *kept = ctx.saved_tensors
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        factor = grad / ctx.temperature
        for number, (rows, column, inside) in enumerate(_blocks(hidden, weight, target_ids)):
            largest, weights = kept[2 * number : 2 * number + 2] or _exponentiate(
                _logits(hidden, weight[rows], ctx.temperature)
            )
            # d logprob / d logits = (one-hot - softmax) / temperature
            grad_logits = weights * (-factor * (largest - logsumexp).exp_())[:, None]
            grad_logits.scatter_add_(1, column, (factor * inside)[:, None])
            grad_logits = grad_logits.to(hidden.dtype)
            grad_hidden += grad_logits @ weight[rows]
            if grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[rows])
        return grad_hidden.to(hidden.dtype), grad_weight, None, None, None


def _blocks(
    hidden: Tensor, weight: Tensor, target_ids: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each block's rows of the weight, the targets' columns in it [tokens, 1], and which targets
    really are inside it [tokens]."""
    at_once = _LOGITS_AT_ONCE.get(hidden.device.type, _LOGITS_AT_ONCE_ELSEWHERE)
    size = max(1, at_once // len(hidden) // 128) * 128
    for start in range(0, len(weight), size):
        column = (target_ids - start).clamp(0, min(size, len(weight) - start) - 1)
        yield slice(start, start + size), column[:, None], column == target_ids - start


def _logits(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = (hidden @ weight.T).float()
    return logits if temperature == 1 else logits.div_(temperature)


def _exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's largest logit [tokens], and exp(logits - largest) in the place of `logits`."""
    largest = logits.amax(1)
    return largest, logits.sub_(largest[:, None]).exp_()
