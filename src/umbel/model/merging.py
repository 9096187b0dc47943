"""Merge an adapter into its base. A lazy weight is merged whenever it is read, so that the whole
model is never in memory."""

import copy
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from umbel.errors import TrainingError
from umbel.model.lazy import LazyTensor, Rows, lazy, values_of
from umbel.model.network import Network

_ROWS_COMPARED = 4096  # at once


@torch.no_grad()
def merged(network: Network) -> Any:
    model = network.model.eval()
    ids = torch.arange(8)[None]
    expected = model(input_ids=ids, use_cache=False).logits.log_softmax(-1)
    # Merging into a tied weight would change the embeddings and the head both.
    head = model.get_output_embeddings()
    head = getattr(head, "original_module", getattr(head, "base_layer", head))
    head.weight = nn.Parameter(head.weight.clone())
    configs = model.config, model.config.get_text_config()
    was_tied = any(getattr(config, "tie_word_embeddings", False) for config in configs)
    for config in configs:
        config.tie_word_embeddings = False
    merged_base = lru_cache(2)(_merged_base)  # an adapter on experts is two, one within the other
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer) and _is_lazy(layer.get_base_layer()):
            vars(layer)["merge"] = _merging_later(layer, merged_base)
    network.adapted.merge_and_unload()
    vars(model).pop("peft_config", None)
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if was_tied and _are_equal(embeddings.weight, head.weight):
        head.weight = embeddings.weight
        for config in configs:
            config.tie_word_embeddings = True
    gap = (model(input_ids=ids, use_cache=False).logits.log_softmax(-1) - expected).abs().mean()
    if not gap < 1e-2:
        raise TrainingError(
            f"Merged, the model's log-probs differ from the adapter's by {gap:.2g}. Export the "
            "adapter itself, without --merge."
        )
    return model


def _merging_later(layer: Any, merged_base: Callable[[Any], nn.Module]) -> Callable[..., None]:
    def merge(**_: Any) -> None:
        del vars(layer)["merge"]
        before = copy.deepcopy(layer, {id(each): each for each in layer.parameters()})

        def read(name: str, rows: Rows) -> Tensor:
            return values_of(merged_base(before).get_parameter(name).data[rows])

        base = layer.get_base_layer()
        for name, each in [*base.named_parameters(recurse=False)]:
            setattr(base, name, nn.Parameter(lazy(each, partial(read, name)), False))

    return merge


@torch.no_grad()
def _merged_base(layer: Any) -> nn.Module:
    twin = copy.deepcopy(layer)
    twin.merge()
    return twin.get_base_layer()


def _is_lazy(module: nn.Module) -> bool:
    return any(isinstance(each, LazyTensor) for each in module.parameters(recurse=False))


def _are_equal(first: Tensor, second: Tensor) -> bool:
    blocks = (
        slice(start, start + _ROWS_COMPARED) for start in range(0, len(first), _ROWS_COMPARED)
    )
    return first.shape == second.shape and all(torch.equal(first[b], second[b]) for b in blocks)
