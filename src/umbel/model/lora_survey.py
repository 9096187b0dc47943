"""Find the layers at which an adapter would not work, by watching one forward and backward pass.

PEFT wraps a module and adds to what it returns. That fails if it returns more than a product, and
does nothing, in silence, if the model reads the weight without calling the module.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from umbel.model.causality import gradients_of
from umbel.model.forwards import evaluating
from umbel.model.lazy import LazyTensor
from umbel.model.quantizing import exact_quantized_layers
from umbel.model.rescaling import undo_rescaling
from umbel.model.towers import lies_in, towers

_PROBE_IDS = range(3, 11)
_READ = "the model uses the weight without calling the layer"
_MORE = "it computes more than a product"
_UNUSED = "no gradient reaches it from text"
_SHARED = "layers share its weight, so it could not be merged"


def linear_layers(model: Any) -> dict[str, Any]:
    """But for the head and the towers'."""
    head, others = model.get_output_embeddings(), towers(model)
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
        if not lies_in(name, others)
    }


def fused_experts(model: Any) -> dict[str, Tensor]:
    """The parameters that stack a matrix for each expert, but for the towers'."""
    others = towers(model)
    return {
        f"{name}.{key}": parameter
        for name, module in model.named_modules()
        if "expert" in f"{name}{type(module).__name__}".lower() and not lies_in(name, others)
        for key, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3
    }


def obstacles(model: Any) -> dict[str, str]:
    """Why not, for each linear layer or fused parameter that cannot take an adapter."""
    layers, experts = linear_layers(model), fused_experts(model)
    # Quantized layers name their weights in many ways, and no model's code reads those.
    weights = {name: getattr(layer, "weight", None) for name, layer in layers.items()} | experts
    owners = layers | {name: model.get_submodule(name.rpartition(".")[0]) for name in experts}
    watch = _Watch({id(weights[name]): owner for name, owner in owners.items()})
    ids = torch.tensor([_PROBE_IDS], device=model.device)
    undo_rescaling(model)  # so that the pass shows which weights it rescales
    with ExitStack() as stack, evaluating(model), exact_quantized_layers(model):
        for owner in dict.fromkeys(owners.values()):
            stack.enter_context(owner.register_forward_pre_hook(watch.entering))
            stack.enter_context(owner.register_forward_hook(watch.leaving))
        with torch.enable_grad(), watch:
            total = model(input_ids=ids, use_cache=False).logits.sum()
        zeros = list(watch.offsets.values())
        gradients = gradients_of(model, total, zeros) if zeros else ()
    undo_rescaling(model)
    reached = {m for m, grad in zip(watch.offsets, gradients, strict=True) if grad is not None}

    holders = Counter(id(p) for module in model.modules() for p in module.parameters(False))
    found = {}
    for name, owner in owners.items():
        was_passed_over = owner not in watch.offsets and "expert" in name  # by the router
        reasons = {
            _SHARED: holders[id(weights[name])] > 1,
            _READ: id(weights[name]) in watch.read,
            _MORE: owner in watch.unlike,
            _UNUSED: name in layers and owner not in reached and not was_passed_over,
        }
        if why := next((why for why, holds in reasons.items() if holds), None):
            found[name] = why
    return found


class _Watch(TorchFunctionMode):
    def __init__(self, owners: dict[int, nn.Module]) -> None:
        """`owners` has the module that holds each weight, by the weight's id."""
        super().__init__()
        self._owners, self._running = owners, Counter[nn.Module]()
        self.read: set[int] = set()  # the weights that were used outside their modules
        self.unlike: set[nn.Module] = set()  # the linear layers that are not just that
        self.offsets: dict[nn.Module, Tensor] = {}  # a zero that was added to each one's output

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            # These take only the dtype or device of their other arguments.
            given = args[:1] if func in (Tensor.to, Tensor.type_as) else args
            for value in (*given, *(kwargs or {}).values()):
                for each in value if isinstance(value, list | tuple) else [value]:
                    owner = self._owners.get(id(each)) if isinstance(each, Tensor) else None
                    if owner is not None and not self._running[owner]:
                        self.read.add(id(each))
        return result

    def entering(self, module: nn.Module, _inputs: Any) -> None:
        self._running[module] += 1

    def leaving(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        if isinstance(module, nn.Linear | Conv1D):
            if _is_product(module, inputs, output):
                zero = output.new_zeros(()).requires_grad_()
                output = output + self.offsets.setdefault(module, zero)
            else:
                self.unlike.add(module)
        self._running[module] -= 1
        return output


def _is_product(layer: Any, inputs: Any, output: Any) -> bool:
    if not isinstance(output, Tensor) or len(inputs) != 1:
        return False
    is_stock = type(layer).forward in (nn.Linear.forward, Conv1D.forward)
    if (
        is_stock
        or type(layer.weight) not in (nn.Parameter, LazyTensor)
        or layer.weight.itemsize == 1
    ):
        return True  # the others are quantized
    if inputs[0].shape[-1] != layer.in_features:
        return False
    expected = nn.functional.linear(inputs[0].to(layer.weight.dtype), layer.weight, layer.bias)
    return output.shape == expected.shape and bool(
        (output - expected).float().norm() <= 0.02 * expected.float().norm()
    )
