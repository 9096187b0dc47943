"""Ask a model what an image becomes, by catching what it hands to its language model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from umbel.data.image_processor import ImageProcessor
from umbel.images import has_images
from umbel.model.attention.interface import UnsupportedModel
from umbel.model.forwards import forwards_replaced
from umbel.model.head import decoder_of


@dataclass(frozen=True)
class Layout:
    """How an image's tokens differ from text."""

    offsets: np.ndarray | None  # [axes, tokens]: their positions, less their places in the row
    shift: int  # the same for every token that follows
    both_ways: bool  # whether each attends to the later ones too
    masks: tuple[str, ...]  # the language model's arguments that say which tokens are images'


# By the language model's argument, and the place in it if it is a list: each [tokens, width].
Features = dict[tuple[str, int | None], Tensor]
EMBEDDINGS = "inputs_embeds", None


class _Caught(Exception):
    pass


def features_of(model: Any, inputs: dict[str, Any], token_id: int) -> tuple[Features, Layout]:
    """`inputs` are the processor's, for one image with text on both sides. Only the tower and its
    projector run."""
    decoder, embedding, given = decoder_of(model), model.get_input_embeddings(), dict[str, Any]()
    width = model.config.get_text_config().hidden_size

    def catch(*_args: Any, **kwargs: Any) -> None:
        given.update(kwargs)
        raise _Caught

    def no_text(ids: Tensor) -> Tensor:
        return torch.zeros(*ids.shape, width, dtype=model.dtype, device=ids.device)

    with forwards_replaced({decoder: catch, embedding: no_text}), suppress(_Caught):
        model(**(inputs := on_device(inputs, model)), use_cache=False)
    if given.get("inputs_embeds") is None:
        raise UnsupportedModel("its language model does not get images as embeddings")
    is_image = inputs["input_ids"] == token_id
    features: Features = {EMBEDDINGS: given["inputs_embeds"][is_image]}
    for name, value in given.items():  # some models add further features after several layers
        for number, each in enumerate(value) if isinstance(value, list | tuple) else ():
            if isinstance(each, Tensor) and each.shape == features[EMBEDDINGS].shape:
                features[name, number] = each
    return features, _layout(given, is_image)


def own_inputs(model: Any, processor: ImageProcessor | None, ids: Sequence[int]) -> dict[str, Any]:
    """Of the model's own forward pass, for one sequence."""
    if processor and has_images(ids):
        return on_device(processor.own_inputs(ids), model)
    return {"input_ids": torch.tensor([[*ids]], device=model.device)}


def on_device(inputs: dict[str, Any], model: Any) -> dict[str, Any]:
    def moved(value: Tensor) -> Tensor:
        return value.to(model.device, model.dtype if value.is_floating_point() else None)

    return {name: moved(v) if isinstance(v, Tensor) else v for name, v in inputs.items()}


def _layout(given: dict[str, Any], is_image: Tensor) -> Layout:
    places, offsets, shift = is_image[0].nonzero()[:, 0].cpu().numpy(), None, 0
    if (positions := given.get("position_ids")) is not None and positions.ndim == 3:
        table = positions[:, 0].cpu().numpy() - np.arange(is_image.shape[1])
        offsets, shift = table[:, places], int(table[-1, -1])
    masks = given.get("attention_mask")
    masks = masks.values() if isinstance(masks, dict) else [masks]
    first, second = places[0], places[min(1, len(places) - 1)]
    both_ways = second > first and any(_sees(mask, first, second) for mask in masks)
    names = [
        name
        for name, value in given.items()
        if isinstance(value, Tensor) and value.dtype == torch.bool and value.equal(is_image)
    ]
    return Layout(offsets, shift, bool(both_ways), tuple(names))


def _sees(mask: Any, query: int, key: int) -> bool:
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return False
    entry = mask[0, 0, query, key]
    return bool(entry if mask.dtype == torch.bool else entry == 0)
