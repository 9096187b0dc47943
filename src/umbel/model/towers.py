"""The parts of a multimodal model that text never reaches: its vision and audio towers, and their
projectors. They are told by where they lie, so no weights are needed."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

_OTHER_MEDIA = re.compile("vision|visual|image|video|audio")


def towers(model: Any) -> list[str]:
    """The names of the outermost such modules, and of such parameters as lie beside them."""
    parts = getattr(model.config, "sub_configs", ())
    if "text_config" not in parts and not any(map(_OTHER_MEDIA.search, parts)):
        return []
    text = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}

    def within(module: nn.Module, prefix: str, is_text: bool) -> Iterator[str]:
        if not is_text:
            yield from (prefix + name for name, _ in module.named_parameters(recurse=False))
        for name, child in module.named_children():
            holds_text = not text.isdisjoint(child.modules())
            if holds_text or (is_text and not _is_for_media(name, child)):
                yield from within(child, f"{prefix}{name}.", is_text or child in text)
            elif next(child.parameters(), None) is not None:
                yield prefix + name

    return list(within(model, "", model in text))


def tower_parameters(model: Any) -> dict[str, Tensor]:
    """Less any that is tied to one that text uses."""
    names, named = towers(model), list(model.named_parameters(remove_duplicate=False))
    used = {parameter for name, parameter in named if not lies_in(name, names)}
    return {name: parameter for name, parameter in named if parameter not in used}


def tower_layers(model: Any) -> list[nn.Module]:
    parts = towers(model)
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, GradientCheckpointingLayer) and lies_in(name, parts)
    ]


def lies_in(name: str, parts: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{part}.") for part in parts)


def _is_for_media(name: str, module: nn.Module) -> bool:
    """Of a module inside the decoder."""
    return bool(_OTHER_MEDIA.search(name)) or "CrossAttention" in type(module).__name__
