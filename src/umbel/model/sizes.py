"""Count what a model holds, from its config alone."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from umbel.config.schema import ModelConfig
from umbel.model.classes import auto_class
from umbel.model.loading import load_architecture
from umbel.model.lora_survey import fused_experts
from umbel.model.towers import lies_in, tower_parameters, towers


@dataclass(frozen=True)
class Sizes:
    """In values, not bytes."""

    parameters: int
    trainable: int  # without a new adapter
    towers: list[str]  # which are frozen, and get none
    experts: list[tuple[int, ...]]  # the shapes of the parameters that stack experts' matrices
    linears: dict[str, tuple[int, ...]]  # the shapes of the linear layers but for the head
    modules: dict[str, int]  # each module's parameters
    layers: int
    hidden: int
    vocabulary: int
    cache_per_token: int  # keys and values, of all layers
    given_bytes: float | None  # of the weights, where they come loaded or quantized

    def adapter(self, settings: Any, experts: bool = False) -> int:
        """About how many parameters an adapter with PEFT's `settings` trains."""
        targets = settings.target_modules or ["q_proj", "v_proj"]
        named = (name for name in self.linears if _is_named(name, targets))
        widths = sum(sum(self.linears[name]) for name in named if not lies_in(name, self.towers))
        if experts and targets == "all-linear":
            widths += sum(count * (rows + columns) for count, rows, columns in self.experts)
        whole = (n for name, n in self.modules.items() if _is_named(name, settings.modules_to_save))
        return settings.r * widths + sum(whole)


def count_sizes(config: ModelConfig) -> Sizes:
    model, given_bytes = config.path, None
    if isinstance(model, str):
        architecture, trusted = load_architecture(config), config.trust_remote_code
        kind = auto_class(architecture, trusted)
        with torch.device("meta"):
            model = kind.from_config(architecture, trust_remote_code=trusted)
        if getattr(model.config, "quantization_config", None):  # to no fewer than 4 bits, as a rule
            given_bytes = model.num_parameters() / 2
    else:
        given_bytes = sum(each.nbytes for each in model.parameters())
    text, head = model.config.get_text_config(), model.get_output_embeddings()
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    layers, heads = getattr(text, "num_hidden_layers", 1), getattr(text, "num_attention_heads", 0)
    key_heads = getattr(text, "num_key_value_heads", None) or heads
    width = getattr(text, "head_dim", None) or hidden // (heads or 1)
    is_frozen = not (config.has_adapter or config.train_vision)
    frozen = set(tower_parameters(model).values()) if is_frozen else ()
    return Sizes(
        parameters=model.num_parameters(),
        trainable=sum(p.numel() for p in model.parameters() if p.requires_grad and p not in frozen),
        towers=towers(model),
        experts=[tuple(each.shape) for each in fused_experts(model).values()],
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
