"""Functions of softmax(logits / temperature), in fp32. Logits are [tokens, width]."""

import torch
from torch import Tensor

from umbel.native.library import Library

_LOGITS_A_TASK = 2**15


def logsumexp(library: Library, logits: Tensor, temperature: float) -> Tensor:
    result = logits.new_empty(len(logits), dtype=torch.float32)
    _run(library, "logsumexp", logits, temperature, result)
    return result


def logits_gradient(
    library: Library,
    logits: Tensor,
    temperature: float,
    logsumexp: Tensor,
    factor: Tensor,
    columns: Tensor,
) -> Tensor:
    """factor * (one-hot - exp(logits / temperature - logsumexp)). A column may lie outside."""
    given = [library.dense(each, len(logits), dtype=torch.float32) for each in (logsumexp, factor)]
    columns = library.dense(columns, len(logits), dtype=torch.long)
    result = logits.new_empty(logits.shape)
    _run(library, "logits_gradient", logits, temperature, *given, columns, result)
    return result


def draw(
    library: Library, logits: Tensor, temperature: float, uniforms: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The token at each uniform number, or the likeliest at a negative one, with its log-prob and
    the entropy."""
    uniforms = library.dense(uniforms, len(logits), dtype=torch.float32)
    token_ids = torch.empty_like(uniforms, dtype=torch.long)
    found = token_ids, torch.empty_like(uniforms), torch.empty_like(uniforms)
    _run(library, "draw", logits, temperature, uniforms, *found)
    return found


def _run(library: Library, kernel: str, logits: Tensor, temperature: float, *more: Tensor) -> None:
    tokens, width = logits.shape
    logits = library.dense(logits, tokens, width)
    places = (each.data_ptr() for each in (logits, *more))
    library.run(kernel, temperature, tokens, width, max(1, _LOGITS_A_TASK // width), *places)
