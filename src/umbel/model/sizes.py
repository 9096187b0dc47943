"""Count what a model holds, from its config alone."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from umbel.config.schema import ModelConfig
from umbel.model.loading import load_architecture


@dataclass(frozen=True)
class Sizes:
    """In values, not bytes."""

    parameters: int
    trainable: int  # without a new adapter
    linears: dict[str, tuple[int, ...]]  # the shapes of the linear layers but for the head
    modules: dict[str, int]  # each module's parameters
    layers: int
    hidden: int
    vocabulary: int
    cache_per_token: int  # keys and values, of all layers
    given_bytes: float | None  # of the weights, where they come loaded or quantized

    def adapter(self, settings: Any) -> int:
        """About how many parameters an adapter with PEFT's `settings` trains."""
        targets = settings.target_modules or ["q_proj", "v_proj"]
        shapes = (s for name, s in self.linears.items() if _is_named(name, targets))
        whole = (n for name, n in self.modules.items() if _is_named(name, settings.modules_to_save))
        return settings.r * sum(map(sum, shapes)) + sum(whole)


def count_sizes(config: ModelConfig) -> Sizes:
    model, given_bytes = config.path, None
    if isinstance(model, str):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                load_architecture(config), trust_remote_code=config.trust_remote_code
            )
        if getattr(model.config, "quantization_config", None):  # to no fewer than 4 bits, as a rule
            given_bytes = model.num_parameters() / 2
    else:
        given_bytes = sum(each.nbytes for each in model.parameters())
    text, head = model.config.get_text_config(), model.get_output_embeddings()
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    layers, heads = getattr(text, "num_hidden_layers", 1), getattr(text, "num_attention_heads", 0)
    key_heads = getattr(text, "num_key_value_heads", None) or heads
    width = getattr(text, "head_dim", None) or hidden // (heads or 1)
    return Sizes(
        parameters=model.num_parameters(),
        trainable=model.num_parameters(only_trainable=True),
        linears={
            name: tuple(module.weight.shape)
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and module is not head
        },
        modules={n: sum(p.numel() for p in m.parameters()) for n, m in model.named_modules()},
        layers=layers,
        hidden=hidden,
        vocabulary=vocabulary,
        cache_per_token=2 * layers * key_heads * width,
        given_bytes=given_bytes,
    )


def _is_named(name: str, wanted: Any) -> bool:
    if isinstance(wanted, str):
        return wanted in ("all-linear", name.rpartition(".")[2]) or bool(re.fullmatch(wanted, name))
    return any(f".{name}".endswith(f".{each}") for each in wanted or ())
