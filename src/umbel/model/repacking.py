"""Faster matrix products for decoding on a CPU, from weights that oneDNN has laid out anew."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from umbel.model.forwards import forwards_replaced
from umbel.model.hardware import has_native_bfloat16, onednn_enabled

_MOST_ROWS = 128  # with more, the ordinary product is as fast


def repacked_linears(model: Any, rows: int) -> AbstractContextManager[None]:
    """Within this, linear layers use a copy of today's weights, laid out for `rows` at a time."""
    linears = [
        module
        for module in (model.modules() if _available(model) else ())
        if type(module) is nn.Linear and module.weight.dtype == model.dtype
    ]
    return forwards_replaced({linear: _repacked(linear, rows) for linear in linears})


def _available(model: Any) -> bool:
    operators = "_reorder_linear_weight", "_linear_pointwise"
    return (
        model.device.type == "cpu"
        and onednn_enabled()
        and all(hasattr(torch.ops.mkldnn, name) for name in operators)
        and (
            model.dtype == torch.float32
            or (model.dtype == torch.bfloat16 and has_native_bfloat16(model.device))
        )
    )


def _repacked(linear: nn.Linear, rows: int) -> Callable[[Tensor], Tensor]:
    ordinary, bias = linear.forward, linear.bias
    weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), rows)
    product = torch.ops.mkldnn._linear_pointwise.default

    def forward(inputs: Tensor) -> Tensor:
        if 0 < inputs.numel() <= _MOST_ROWS * inputs.shape[-1]:
            return product(inputs, weight, bias, "none", [], "")
        return ordinary(inputs)

    return forward
