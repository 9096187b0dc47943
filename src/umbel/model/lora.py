"""Put a LoRA adapter on a model, through PEFT: a new one, or one that was trained before."""

import copy
import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch

from umbel.config.training import LoraConfig
from umbel.errors import InputError, suggestion
from umbel.model.identity import same_model
from umbel.model.lora_targets import ALL_LINEAR, fit_targets
from umbel.store.folder import ADAPTER_CONFIG

PEFT_NAMES = {
    "rank": "r",
    "alpha": "lora_alpha",
    "targets": "target_modules",
    "modules_to_save": "modules_to_save",
    "rslora": "use_rslora",
    "dora": "use_dora",
    "dropout": "lora_dropout",
}
_TARGETING = (
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "rank_pattern",
    "alpha_pattern",
)


def adapter_settings(config: LoraConfig, base: Any, warn: Callable[[str], None]) -> Any:
    """PEFT's config for the adapter, checked as far as can be without weights. `base` is the
    model's name, or the model."""
    settings = _stored_settings(config, base, warn) if config.start_from else _new_settings(config)
    note_dropout(config.dropout or settings.lora_dropout, warn)
    return settings


def note_dropout(dropout: float, warn: Callable[[str], None]) -> None:
    if dropout:
        warn(f"LoRA dropout of {dropout:g} has no effect: sampler and trainer use no dropout.")


def fitted(
    model: Any, settings: Any, for_vllm: bool, train_vision: bool = False
) -> tuple[Any, dict[str, str]]:
    """A new adapter's settings for this model, and why each target that is left out is."""
    settings, names = copy.deepcopy(settings), [name for name, _ in model.named_modules()]
    layers = sorted({name.rpartition(".")[2] for name in names if name})
    lists = {"targets": settings.target_modules, "modules_to_save": settings.modules_to_save}
    for key, wanted in lists.items():
        for name in () if isinstance(wanted, str | None) else wanted:
            if not any(f".{full}".endswith(f".{name}") for full in names):  # PEFT passes over it
                raise InputError(
                    f"lora.{key}: the model has no module {name!r}. Choose from "
                    f"{', '.join(n for n in layers if not n.isdigit())}.{suggestion(name, layers)}"
                )
    if isinstance(targets := settings.target_modules, str):
        if targets.lower() == ALL_LINEAR:
            settings.target_modules = ALL_LINEAR
        elif targets in layers:
            settings.target_modules = {targets}  # a bare name would be a pattern
    elif targets is None and not settings.target_parameters:
        usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        kinds = model.config.model_type, model.config.get_text_config().model_type
        settings.target_modules = next((set(usual[kind]) for kind in kinds if kind in usual), None)
    return settings, fit_targets(model, settings, for_vllm, train_vision)


def with_targets_of(folder: str, settings: Any) -> Any:
    """`settings` with the targets of the adapter in `folder`, however those were arrived at."""
    settings, stored = copy.deepcopy(settings), stored_settings(folder, "checkpoint")
    for key in _TARGETING:
        setattr(settings, key, getattr(stored, key))
    return settings


def stored_names(name: str) -> list[str]:
    """Of an adapter's weights."""
    return list(_stored_weights(_folder(name)))


def attach(model: Any, settings: Any, start_from: str | None, seed: int) -> Any:
    """The `PeftModel` around `model`, whose layers are changed in place."""
    settings, names = copy.deepcopy(settings), {name for name, _ in model.named_modules()}
    given = copy.copy(settings.target_modules)
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT corrects it itself
            torch.default_generator.manual_seed(seed)  # the matrices are drawn on the CPU
            warnings.filterwarnings("ignore", "You have passed exclude_modules")
            adapted = peft.get_peft_model(model, settings)
    except (ValueError, TypeError, NotImplementedError) as error:
        if start_from:
            raise _foreign(start_from, str(error)) from None
        raise InputError(f"lora: {error} Correct lora.targets or lora.options.") from None
    if start_from:
        _load_weights(adapted, _folder(start_from))
    if isinstance(given, set) and all(name in names for name in given):
        settings.target_modules = given  # PEFT shortens them, to names that may mean more to it
    return adapted


def stored_settings(name: str, key: str) -> Any:
    try:
        settings = peft.PeftConfig.from_pretrained(_folder(name))
    except Exception as error:  # the Hub's, json's and PEFT's own
        raise InputError(
            f"{key}: {name} holds no adapter that PEFT reads ({error}). "
            f"Name a folder or a Hub id with an {ADAPTER_CONFIG}."
        ) from None
    if settings.is_prompt_learning:
        raise InputError(f"{key}: {name} is a learned prompt. Name a LoRA adapter.")
    settings.inference_mode = False
    return settings


def _new_settings(config: LoraConfig) -> Any:
    known = inspect.signature(peft.LoraConfig).parameters
    for option in config.options:
        if ours := next((key for key, name in PEFT_NAMES.items() if name == option), None):
            raise InputError(f"lora.options.{option}: it has a key of its own. Set lora.{ours}.")
        if option not in known:
            raise InputError(
                f"lora.options.{option}: PEFT has no such option.{suggestion(option, known)}"
            )
    ours_too = {name: getattr(config, key) or None for key, name in PEFT_NAMES.items()}
    keywords = {name: value for name, value in ours_too.items() if value and name != "lora_dropout"}
    if config.targets == "default":
        del keywords["target_modules"]
    if float(keywords["lora_alpha"]).is_integer():  # servers read it as an integer
        keywords["lora_alpha"] = int(keywords["lora_alpha"])
    try:
        return peft.LoraConfig(**{"task_type": "CAUSAL_LM"} | keywords | config.options)
    except (ValueError, TypeError) as error:
        raise InputError(f"lora.options: {error} Correct or remove that option.") from None


def _stored_settings(config: LoraConfig, base: Any, warn: Callable[[str], None]) -> Any:
    name = config.start_from or ""
    settings = stored_settings(name, "lora.start_from")
    if not isinstance(settings, peft.LoraConfig):
        raise InputError(f"lora.start_from: {name} is no LoRA adapter. Name one that is.")
    given = {n: getattr(config, key) for key, n in PEFT_NAMES.items() if key != "dropout"}
    for key, value in (given | config.options).items():
        stored = getattr(settings, key, None)
        same = set(value) == set(stored or ()) if isinstance(value, list) else value == stored
        if value and value not in ("all-linear", "default") and not same:
            raise InputError(
                f"lora: {key} is {value}, but the adapter in {name} has {stored}. "
                "Remove that key: lora.start_from brings its own settings."
            )
    made_for, base = settings.base_model_name_or_path, getattr(base, "name_or_path", base)
    same_base = same_model(made_for, base) if made_for and base and config.check_base else True
    if same_base is None:
        warn(f"lora.start_from: {name} was made for {made_for}. Is {base} the same model?")
    elif not same_base:
        raise InputError(
            f"lora.start_from: the adapter in {name} was made for another model, {made_for}, not "
            f"{base}. Set model to that; or, if this is meant, lora.check_base = false."
        )
    return settings


def _load_weights(adapted: Any, name: str) -> None:
    """PEFT's own loading goes on, with at most a warning, when the layers do not match."""
    stored = _stored_weights(name)
    wanted = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    whole = peft.get_peft_model_state_dict(adapted, save_embedding_layers=True)
    whole |= adapted.state_dict()
    for key in wanted.keys() - stored.keys():
        raise _foreign(name, f"it has nothing for {key}.")
    for key, tensor in stored.items():
        expected = wanted.get(key, whole.get(key))
        if expected is None:
            raise _foreign(name, f"the model has no place for {key}.")
        if tensor.shape != expected.shape:
            raise _foreign(name, f"{key} is {list(tensor.shape)}, not {list(expected.shape)}.")
    peft.set_peft_model_state_dict(adapted, stored)
    for key, tensor in wanted.items():  # which are the model's own, and PEFT may have missed some
        tensor.copy_(stored[key])


def _stored_weights(name: str) -> dict[str, torch.Tensor]:
    try:
        return peft.load_peft_weights(name, device="cpu")
    except Exception as error:
        raise InputError(f"lora.start_from: cannot read the weights in {name}: {error}") from None


def _foreign(name: str, evidence: str) -> InputError:
    return InputError(
        f"lora.start_from: the adapter in {name} was made for another model: {evidence} "
        "Set model to the one it was trained on."
    )


def _folder(name: str) -> str:
    path = Path(name).expanduser()
    if (path / "final" / ADAPTER_CONFIG).exists():
        return str(path / "final")
    return str(path) if path.exists() else name
