"""Attention that also returns its log-sum-exp: the one device-specific piece of the fast path.

Shapes throughout: query [batch, heads, queries, width], key and value [batch, heads, keys, width],
log-sum-exp [batch, heads, queries] in fp32. A mask is added to the scores. Going forward, key and
value may have fewer heads, each read by a run of the query's.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

Part = tuple[Tensor, Tensor]  # the output and log-sum-exp of attention over some of the keys

_SCORES_AT_ONCE = 2**24  # bounds the memory of the portable kernels
_FLASH_SHARES_HEADS = torch.__version__ >= "2.9"


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    causal: bool = False,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The attention's output and log-sum-exp."""
    if _flash_applies(query, key, value):
        if not _FLASH_SHARES_HEADS:
            key, value = repeat_heads(key, query), repeat_heads(value, query)
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            *map(_dense_rows, (query, key, value)), 0.0, causal, attn_mask=mask, scale=scale
        )
    return portable_attend(query, key, value, scale, causal, mask)


def attend_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    scale: float,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """This part's gradients of query, key and value, given the output of all parts merged."""
    if _flash_applies(query, key, value):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *map(_dense_rows, (grad, query, key, value, output)),
            logsumexp,
            0.0,
            causal,
            scale=scale,
        )
    return portable_attend_backward(grad, query, key, value, output, logsumexp, scale, causal)


def merge(first: Part, second: Part) -> Part:
    """Attention over the keys of both, in fp32."""
    return merged_output([first, second]), torch.logaddexp(first[1], second[1])


def merged_output(parts: Sequence[Part]) -> Tensor:
    """The fp32 output alone, over the keys of any number of parts."""
    if len(parts) == 1:
        return parts[0][0].float()
    (output, logsumexp), (other, other_logsumexp) = reduce(merge, parts[:-1]), parts[-1]
    share = (other_logsumexp - logsumexp).sigmoid_()
    return torch.lerp(output.float(), other.float(), share.unsqueeze(-1))


def repeat_heads(tensor: Tensor, query: Tensor) -> Tensor:
    """Keys or values with one head per query head."""
    repeats = query.shape[1] // tensor.shape[1]
    return tensor if repeats == 1 else tensor.repeat_interleave(repeats, dim=1)


def portable_attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    causal: bool = False,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    outputs, sums = [], []
    for _, scores in _score_blocks(query, key, scale, causal):
        scores = scores if mask is None else scores + mask
        sums.append(scores.logsumexp(-1))
        outputs.append(_by_shared_head(scores.softmax(-1), value.float()))
    return torch.cat(outputs, 2).to(query.dtype), torch.cat(sums, 2)


def portable_attend_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    scale: float,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    grad, query, key, value = grad.float(), query.float(), key.float(), value.float()
    grad_query, grad_key, grad_value = map(torch.zeros_like, (query, key, value))
    expected = (grad * output).sum(-1, keepdim=True)
    for rows, scores in _score_blocks(query, key, scale, causal):
        weights = (scores - logsumexp[:, :, rows, None]).exp()
        grad_scores = weights * (grad[:, :, rows] @ value.mT - expected[:, :, rows]) * scale
        grad_query[:, :, rows] = grad_scores @ key
        grad_key += grad_scores.mT @ query[:, :, rows]
        grad_value += weights.mT @ grad[:, :, rows]
    return grad_query, grad_key, grad_value


def _score_blocks(
    query: Tensor, key: Tensor, scale: float, causal: bool
) -> Iterator[tuple[slice, Tensor]]:
    size = max(1, _SCORES_AT_ONCE // (query.shape[:2].numel() * key.shape[2]))
    for start in range(0, query.shape[2], size):
        rows = slice(start, start + size)
        scores = _by_shared_head(query[:, :, rows].float(), key.float().mT) * scale
        if causal:
            future = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device)
            scores = scores.masked_fill(future.triu(start + 1), -torch.inf)
        yield rows, scores


def _by_shared_head(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, without a copy of `right` for each head that shares one of its own."""
    product = left.reshape(*right.shape[:2], -1, left.shape[3]) @ right
    return product.view(*left.shape[:3], -1)


def has_cpu_flash() -> bool:
    """Whether this torch has the private CPU operators."""
    name = "_scaled_dot_product_flash_attention_for_cpu"
    return hasattr(torch.ops.aten, name) and hasattr(torch.ops.aten, f"{name}_backward")


def _flash_applies(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not query.shape[2] or not key.shape[2]:  # the CPU operator would kill the process
        raise ValueError("an empty segment reached an attention kernel")
    return query.is_cpu and key.shape[-1] == value.shape[-1] and has_cpu_flash()


def _dense_rows(tensor: Tensor) -> Tensor:
    """The CPU operator returns garbage if the last dimension is strided."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
