"""A linear layer for a few rows at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from umbel.native.library import Library


def linear(library: Library, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """From a copy of `weight`, whose rows must be of even length."""
    outputs, width = weight.shape
    weight = library.dense(weight, outputs, width)
    if outputs % library.tile:
        weight = pad(weight, (0, 0, 0, -outputs % library.tile))
    panels = weight.view(torch.int32).unflatten(0, (-1, library.tile)).mT.contiguous()
    bias = None if bias is None else library.dense(bias, outputs)

    def multiply(inputs: Tensor) -> Tensor:
        rows = inputs.shape[:-1]
        inputs, result = library.dense(inputs, *rows, width), inputs.new_empty(*rows, outputs)
        places = inputs.data_ptr(), panels.data_ptr(), 0 if bias is None else bias.data_ptr()
        library.run("linear", 0, rows.numel(), width, outputs, *places, result.data_ptr())
        return result

    return multiply
