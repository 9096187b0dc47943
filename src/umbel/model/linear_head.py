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


def linear_logprobs(
    hidden: Tensor, weight: Tensor, target_ids: Tensor, temperature: float
) -> Tensor:
    """hidden: [tokens, hidden]; weight: [vocabulary, hidden]; the result: [tokens], fp32."""
    return _LinearLogprobs.apply(hidden, weight, target_ids, temperature)


class _LinearLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, target_ids: Tensor, temperature: float
    ) -> Tensor:
        chosen, sums = hidden.new_zeros(len(hidden), dtype=torch.float32), []
        for _, logits, column, inside in _blocks(hidden, weight, target_ids, temperature):
            chosen = torch.where(inside, logits.gather(1, column)[:, 0], chosen)
            largest = logits.amax(1)
            sums.append(logits.sub_(largest[:, None]).exp_().sum(1).log_() + largest)
        logsumexp = torch.stack(sums).logsumexp(0)
        ctx.save_for_backward(hidden, weight, target_ids, logsumexp)
        ctx.temperature = temperature
        return chosen - logsumexp

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, target_ids, logsumexp = ctx.saved_tensors
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        factor = -grad[:, None] / ctx.temperature
        for rows, logits, column, inside in _blocks(hidden, weight, target_ids, ctx.temperature):
            # d logprob / d logits = (one-hot - softmax) / temperature
            softmax = logits.sub_(logsumexp[:, None]).exp_()
            softmax.scatter_add_(1, column, -inside[:, None].float())
            grad_logits = softmax.mul_(factor).to(hidden.dtype)
            grad_hidden += grad_logits @ weight[rows]
            if grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[rows])
        return grad_hidden.to(hidden.dtype), grad_weight, None, None


def _blocks(
    hidden: Tensor, weight: Tensor, target_ids: Tensor, temperature: float
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Each block's rows of the weight, its fp32 logits [tokens, block], the targets' columns in
    it [tokens, 1], and which targets really are inside it [tokens]."""
    at_once = _LOGITS_AT_ONCE.get(hidden.device.type, _LOGITS_AT_ONCE_ELSEWHERE)
    size = max(1, at_once // len(hidden) // 128) * 128
    for start in range(0, len(weight), size):
        rows = slice(start, start + size)
        logits = (hidden @ weight[rows].T).float()
        column = (target_ids - start).clamp(0, logits.shape[1] - 1)
        tempered = logits if temperature == 1 else logits.div_(temperature)
        yield rows, tempered, column[:, None], column == target_ids - start
