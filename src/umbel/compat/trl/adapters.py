"""PEFT's and bitsandbytes' config objects as umbel's keys."""

import dataclasses
from typing import Any

from umbel.errors import InputError
from umbel.model.lora import PEFT_NAMES

_NOT_SETTINGS = (
    "peft_type",
    "task_type",
    "peft_version",
    "base_model_name_or_path",
    "inference_mode",
)


def lora_table(settings: Any) -> dict[str, Any]:
    import peft

    if not isinstance(settings, peft.LoraConfig):
        raise InputError(
            f"peft_config: found a {type(settings).__name__}. Pass a LoraConfig; or apply it with "
            "get_peft_model yourself, and pass that model."
        )
    usual, values = peft.LoraConfig(), {}
    for name in (each.name for each in dataclasses.fields(settings)):
        value = getattr(settings, name)
        if name in PEFT_NAMES.values() or (
            value != getattr(usual, name) and name not in _NOT_SETTINGS
        ):
            values[name] = sorted(value) if isinstance(value, set) else value
    table = {key: values.pop(name) or None for key, name in PEFT_NAMES.items()}
    return table | {"targets": table["targets"] or "default", "options": values}


def bits(settings: Any) -> str:
    if isinstance(settings, dict):
        from transformers import BitsAndBytesConfig

        settings = BitsAndBytesConfig(**settings)
    if settings.load_in_8bit:
        return "8bit"
    if settings.bnb_4bit_quant_type != "nf4":
        raise InputError(
            'quantization_config: umbel loads 4 bits as nf4. Set bnb_4bit_quant_type="nf4".'
        )
    return "4bit"
