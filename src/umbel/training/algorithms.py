"""Optimizers by name."""

from typing import Any

import torch
from torch import Tensor

from umbel.config.training import OptimizerConfig
from umbel.errors import InputError
from umbel.system.importing import import_extra

# name: (its library, its class there, bytes of state per parameter)
_ALGORITHMS = {
    "adamw": ("torch", "AdamW", 8),
    "adamw_8bit": ("bitsandbytes", "AdamW8bit", 2),
    "adafactor": ("torch", "Adafactor", 0),
    "lion": ("bitsandbytes", "Lion", 4),
    "lion_8bit": ("bitsandbytes", "Lion8bit", 1),
    "rmsprop": ("torch", "RMSprop", 4),
    "sgd": ("torch", "SGD", 0),
}


def make_algorithm(
    config: OptimizerConfig, masters: list[Tensor], fused: bool
) -> torch.optim.Optimizer:
    library, name, _ = _ALGORITHMS[config.name]
    module = torch if library == "torch" else import_extra(library, "optimizer.name")
    options: dict[str, Any] = {"betas": config.adam_betas} if config.is_adam else {}
    if config.name == "adamw" and fused:
        options["fused"] = True
    elif library == "torch":  # all tensors at once would take a further copy of them all
        options["foreach"] = False
    groups = [
        {"params": [m for m in masters if m.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [m for m in masters if m.ndim <= 1], "weight_decay": 0.0},
    ]
    try:
        return getattr(module.optim, name)(groups, **options | config.options)
    except (TypeError, ValueError) as error:
        raise InputError(f"optimizer.options: {error}. Correct or remove that option.") from None


def check_algorithm(config: OptimizerConfig) -> None:
    """Raise now what making it for the real weights would raise."""
    make_algorithm(config, [torch.zeros(1, 1)], fused=True)


def can_be_sharded(config: OptimizerConfig) -> bool:
    return config.name != "adafactor" and not config.name.endswith("8bit")


def state_bytes(config: OptimizerConfig) -> int:
    """Per trained parameter."""
    return _ALGORITHMS[config.name][2] + (4 if config.options.get("momentum") else 0)
