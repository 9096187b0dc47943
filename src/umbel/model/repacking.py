"""Faster matrix products for decoding on a CPU, from weights that are laid out anew."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from umbel.model.forwards import forwards_replaced
from umbel.model.hardware import has_native_bfloat16, is_intel, onednn_enabled
from umbel.model.lora_products import PlainLora, plain_loras
from umbel.model.wiring import Wiring, linear_products

_MOST_ROWS = 128  # with more, the ordinary product is as fast
_FEWEST_FOR_MKL = 2**18  # values in a weight: MKL reserves megabytes for even the smallest


def repacked_linears(model: Any, wiring: Wiring, rows: int) -> AbstractContextManager[None]:
    """Within this, linear layers use a copy of today's weights, laid out for `rows` at a time."""
    if not _available(model):
        return forwards_replaced({})
    loras = {lora.layer: lora for lora in plain_loras(model)}
    products, siblings = linear_products(model), wiring.siblings
    if model.dtype != torch.float32:
        # Merged in bf16, a young adapter would round away, and the sampler not follow the trainer.
        products = [loras[each].base if each in loras else each for each in products]
        siblings = [each for each in siblings if not loras.keys() & each]
    joined = {module for each in siblings for module in each}
    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    for modules in (*siblings, *([each] for each in products if each not in joined)):
        product = _Product([loras.get(module, module) for module in modules], rows)
        for number, module in enumerate(modules):
            forwards[module] = partial(product.output, number, module.forward)
    return forwards_replaced(forwards)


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


class _Product:
    """One product for layers that read the same input. The first to be called computes it."""

    def __init__(self, layers: Sequence[Any], rows: int) -> None:
        weights, biases = zip(*map(_weight_and_bias, layers), strict=True)
        self._widths = [len(weight) for weight in weights]
        joined_bias = None
        if any(bias is not None for bias in biases):
            pairs = zip(weights, biases, strict=True)
            joined_bias = torch.cat([w.new_zeros(len(w)) if b is None else b for w, b in pairs])
        weight = torch.cat(weights) if len(weights) > 1 else weights[0].detach()
        self._multiply = (_by_mkl if _suits_mkl(weight) else _by_onednn)(weight, joined_bias, rows)
        self._most_values = _MOST_ROWS * weight.shape[1]
        self._inputs: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}  # outputs for `_inputs` that were not yet asked for

    def output(self, number: int, ordinary: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or number not in self._waiting:
            if not 0 < inputs.numel() <= self._most_values:
                return ordinary(inputs)
            output = self._multiply(inputs)
            if len(self._widths) == 1:
                return output
            self._inputs = inputs
            self._waiting = dict(enumerate(output.split_with_sizes(self._widths, -1)))
        return self._waiting.pop(number)


def _by_onednn(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: multiply(inputs, packed, bias, "none", [], "")


def _by_mkl(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, rows)
    multiply, width = torch.ops.mkl._mkl_linear.default, weight.shape[1]
    # MKL's layout serves any number of rows, as CTranslate2 also relies on. Told the number at
    # hand, the operator reads only the shape of the ordinary weight. NaNs would show it otherwise.
    shape = weight.new_full((), torch.nan).expand(weight.shape)
    return lambda inputs: multiply(inputs, packed, shape, bias, inputs.numel() // width)


def _suits_mkl(weight: Tensor) -> bool:
    """On Intel's processors it beats oneDNN, and on AMD's it is far behind."""
    is_large = weight.numel() >= _FEWEST_FOR_MKL and weight.dtype == torch.float32
    return is_large and is_intel() and hasattr(torch.ops.mkl, "_mkl_linear")


def _weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    if isinstance(layer, PlainLora):
        return layer.merged_weight(), layer.base.bias
    return layer.weight, layer.bias
