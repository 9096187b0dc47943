"""A run's folder in the place of a model, which stands for the weights that the run ended with."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from umbel.config import Config, load_config
from umbel.config.table import Table
from umbel.config.training import LoraConfig
from umbel.errors import InputError
from umbel.store.folder import ABOUT, ADAPTER_CONFIG, FINAL, read_about, read_settings
from umbel.store.working_folder import anchored


def with_run_as_model(config: Config, note: Callable[[str], None]) -> Config:
    name = config.model.path
    if not isinstance(name, str) or not ((run := Path(name).expanduser()) / ABOUT).is_file():
        return config
    about, final = read_about(run), run / FINAL
    if about.get("status") not in ("finished", "stopped") or not final.is_dir():
        raise InputError(
            f"model: the run in {name} has not ended, so it has no final weights. Finish it with "
            f"--resume, or take a checkpoint's with `umbel export {name} FOLDER`."
        )
    settings = _given(config)
    model = _given(config.model) | {"path": str(final)}
    if not (final / ADAPTER_CONFIG).exists():
        return load_config(settings | {"model": model})
    merging = f"first merge it, with `umbel export {name} FOLDER --merge`, and name that folder"
    if config.lora is None and "lora" in config.model_fields_set:
        raise InputError(f"lora: it is off, but {name} holds an adapter. Turn it on, or {merging}.")
    if config.lora and config.lora.start_from:
        raise InputError(
            f"lora.start_from: {name} brings its own adapter. Remove it, or {merging}."
        )
    note(
        f"{name} holds an adapter, which goes on training with its own rank and targets. For "
        f"another, or all weights, {merging}."
    )
    base = anchored(read_settings(run), run, about.get("started_in"))["model"]
    kept = {key: base[key] for key in ("path", "revision", "quantize") if key in base}
    model = {"tokenizer": str(final)} | kept | model | {"path": base["path"]}
    lora = {"start_from": str(final), "check_base": False}
    if config.lora:  # less what stands for a new adapter's defaults
        usual = LoraConfig.model_validate({})
        lora = {k: v for k, v in _given(config.lora).items() if v != getattr(usual, k)} | lora
    return load_config(settings | {"model": model, "lora": lora})


def _given(table: Table) -> dict[str, Any]:
    return {key: value for key, value in table if key in table.model_fields_set}
