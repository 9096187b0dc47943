"""Fit a new adapter's targets to the model: its experts in, and what would not work left out."""

import re
from collections.abc import Collection
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTuner, check_target_module_exists
from torch import nn

from umbel.errors import InputError
from umbel.model.lora_survey import fused_experts, linear_layers, obstacles
from umbel.model.towers import lies_in, towers

ALL_LINEAR = "all-linear"
_NOT_FOR_EXPERTS = "use_dora", "lora_bias", "velora_config", "kasa_config"


def fit_targets(
    model: Any, settings: Any, for_vllm: bool, train_vision: bool = False
) -> dict[str, str]:
    """Change PEFT's `settings`. Returns why not, for each target that is left out."""
    layers, experts, others = linear_layers(model), fused_experts(model), towers(model)
    others = _not_for_adapters(model, others) if train_vision else others
    left_out = obstacles(model) | _refused_by_peft(model, settings, layers)
    left_out |= _lost_by_peft(model, settings, layers)
    is_all = settings.target_modules == ALL_LINEAR
    if is_all:
        wanted = [name for name in layers if _is_target(settings, name)]
        if why := why_no_experts(settings, for_vllm):
            left_out |= dict.fromkeys(experts, why)
        narrow = [name.rpartition(".")[0] for name, each in experts.items() if each.itemsize == 1]
        left_out |= {name: "they are quantized" for name in experts if lies_in(name, narrow)}
        _add_experts(model, settings, experts, left_out, wanted)
    else:
        wanted = [name for name, _ in model.named_modules() if _is_target(settings, name)]
        left_out = {name: why for name, why in left_out.items() if name in wanted}
        _require_some(wanted, left_out, others, settings)

    modules = [name for name, _ in model.named_modules()]
    excluded = [rf"{re.escape(name)}(\..*)?" for name in others if name in modules]
    excluded += _patterns(left_out.keys() & modules, modules)
    if excluded:
        settings.exclude_modules = "|".join([*_as_patterns(settings.exclude_modules), *excluded])
    whole = [name for name in modules if name.endswith(tuple(settings.modules_to_save or ()))]
    if (of_text := [name for name in whole if not lies_in(name, others)]) and of_text != whole:
        settings.modules_to_save = of_text
    for name, module in model.named_modules() if is_all else ():
        if isinstance(module, nn.Conv1d) and not lies_in(name, others):
            left_out[name] = "it is a convolution"
    return left_out


def why_no_experts(settings: Any, for_vllm: bool) -> str | None:
    """Why `all-linear` does not take in fused experts, if so."""
    if getattr(settings, "target_parameters", None) is not None:
        return "lora.options.target_parameters chooses"
    if option := next((key for key in _NOT_FOR_EXPERTS if getattr(settings, key, None)), None):
        return f"PEFT cannot adapt fused experts with {option}"
    if not isinstance(getattr(settings, "init_lora_weights", True), bool):
        return "fused experts take only the default init_lora_weights"
    return "vLLM samples, and reads experts' adapters in a layout of its own" if for_vllm else None


def described(left_out: dict[str, str]) -> str:
    by_reason: dict[str, dict[str, None]] = {}
    for name, why in left_out.items():
        by_reason.setdefault(why, {})[re.split(r"\.\d+\.", name)[-1]] = None
    return "; ".join(f"{', '.join(names)} ({why})" for why, names in by_reason.items())


def _add_experts(
    model: Any,
    settings: Any,
    experts: Collection[str],
    left_out: dict[str, str],
    layers: list[str],
) -> None:
    chosen = [name for name in experts if name not in left_out]
    endings = {".".join(name.split(".")[-2:]) for name in chosen}
    matched = {name for name, _ in model.named_parameters() if _ends_in(name, endings)}
    if len(chosen) < len(experts) or matched != set(chosen):
        # For some families PEFT adds every expert to a short name such as `up_proj`.
        settings.target_modules = {name for name in layers if name not in left_out}
        endings = set(chosen)
    if endings:
        settings.target_parameters = sorted(endings)
    for name in experts:
        if _ends_in(name, settings.target_parameters or ()):
            left_out.pop(name, None)


def _refused_by_peft(model: Any, settings: Any, layers: Collection[str]) -> dict[str, str]:
    check: Any = getattr(BaseTuner, "_check_target_module_compatiblity", lambda *_: None)
    found = {}
    for name in layers:
        try:
            check(None, settings, model, name.rpartition(".")[2])
        except ValueError:
            found[name] = "PEFT refuses it, as fused kernels would pass it by"
    return found


def _lost_by_peft(model: Any, settings: Any, layers: Collection[str]) -> dict[str, str]:
    """As it loads an adapter, PEFT renames its weights by rules meant for the model's older
    checkpoints. One that such a rule catches by mistake is dropped."""
    try:
        from peft.utils.transformers_weight_conversion import (
            convert_peft_adapter_state_dict_for_transformers as converted,
        )
    except ImportError:  # an older PEFT, which renames nothing
        return {}
    keys = {f"base_model.model.{name}.lora_A.weight": name for name in layers}
    kept = converted(model, settings, dict.fromkeys(keys, torch.zeros(1, 1)))
    return {keys[key]: "PEFT would not load its adapter back" for key in keys if key not in kept}


def _not_for_adapters(model: Any, parts: list[str]) -> list[str]:
    """Of towers that train. `nn.MultiheadAttention` reads its layer's weight without calling it."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.MultiheadAttention) and lies_in(name, parts)
    ]


def _require_some(
    wanted: list[str], left_out: dict[str, str], others: list[str], settings: Any
) -> None:
    unusable = left_out | {n: "text never reaches it" for n in wanted if lies_in(n, others)}
    if wanted and len(unusable) == len(wanted) and not settings.target_parameters:
        raise InputError(
            f"lora.targets: an adapter would work at none of them: {described(unusable)}. "
            "Remove the key, for all the layers at which it does."
        )


def _is_target(settings: Any, name: str) -> bool:
    if settings.target_modules == ALL_LINEAR:
        return not any(re.fullmatch(each, name) for each in _as_patterns(settings.exclude_modules))
    return bool(settings.target_modules and check_target_module_exists(settings, name))


def _patterns(names: Collection[str], modules: list[str]) -> list[str]:
    """Regular expressions for just those modules: one for all layers, where that is right."""
    patterns = {re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(name)) for name in names}
    matched = {name for name in modules if any(re.fullmatch(each, name) for each in patterns)}
    return sorted(patterns if matched == set(names) else map(re.escape, names))


def _as_patterns(excluded: Any) -> list[str]:
    if isinstance(excluded, str):
        return [f"({excluded})"]
    return [rf"(.*\.)?{re.escape(name)}" for name in sorted(excluded or ())]


def _ends_in(name: str, endings: Collection[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)
