"""Root-mean-square norms over the last dimension."""

import torch
from torch import Tensor

from umbel.native.library import Library

_VALUES_A_TASK = 2**16


def normalized(library: Library, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _run(library, inputs, weight, epsilon, 0, 0)


def gradients(
    library: Library, grad: Tensor, inputs: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Those of `inputs` and, in fp32, of `weight`."""
    grad, width = library.dense(grad, *inputs.shape), len(weight)
    tasks = -(-inputs.shape[:-1].numel() // _together(width))
    sums = grad.new_zeros(tasks, width + -width % library.tile, dtype=torch.float32)
    grad_inputs = _run(library, inputs, weight, epsilon, grad.data_ptr(), sums.data_ptr())
    return grad_inputs, sums[:, :width].sum(0)


def _run(library: Library, inputs: Tensor, weight: Tensor, epsilon: float, *more: int) -> Tensor:
    shape = inputs.shape
    inputs, weight = library.dense(inputs, *shape), library.dense(weight, width := shape[-1])
    result = torch.empty_like(inputs)
    places = inputs.data_ptr(), weight.data_ptr(), result.data_ptr()
    library.run("normalize", epsilon, shape[:-1].numel(), width, _together(width), *places, *more)
    return result


def _together(width: int) -> int:
    return max(1, _VALUES_A_TASK // width)
