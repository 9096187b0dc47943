"""Notice what has changed between a checkpoint and the run that would go on from it."""

import json
import tomllib
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from umbel.config import Config
from umbel.config.differences import differences, format_value, keys_at_defaults
from umbel.config.files import config_as_toml
from umbel.config.training import LoraConfig
from umbel.data.rows import Rows
from umbel.errors import InputError
from umbel.model.hardware import dtype_name
from umbel.model.lazy import values_of
from umbel.model.network import Network
from umbel.store.checkpoints import Checkpoint, Checkpoints
from umbel.store.folder import ADAPTER_CONFIG, FINAL, RunFolder, read_settings

_ROWS_COMPARED = 20_000
_VALUES_COMPARED = 4096  # of each parameter
_TARGETING_OPTIONS = "target_parameters", "exclude_modules", "rank_pattern", "alpha_pattern"


def checkpoint_to_resume(
    folder: RunFolder, steps: int, optimizer: str, warn: Callable[[str], None]
) -> Checkpoint | None:
    """`None` means that the run starts afresh."""
    checkpoint = Checkpoints(folder.path).newest_whole(warn) if folder.resuming else None
    if checkpoint is None:
        if folder.resuming and (folder.path / FINAL).exists():
            key = "lora.start_from" if (folder.path / FINAL / ADAPTER_CONFIG).exists() else "model"
            raise InputError(
                f"--resume: {folder.path} has a trained model but no checkpoint to go on from. "
                f"Set {key} to {folder.path / FINAL} and output to a new folder, or start again "
                "with --overwrite."
            )
        return None
    if checkpoint.step > steps:
        raise InputError(f"steps: the run has done {checkpoint.step}, more than {steps}. Raise it.")
    if (before := checkpoint.state["optimizer"]["name"]) != optimizer:
        raise InputError(f"optimizer.name: {checkpoint.path} is of {before}. Set it to that.")
    return checkpoint


def changed_keys(checkpoint: Checkpoint, config: Config) -> list[str]:
    """Keys that are newer than the checkpoint count as having had their defaults."""
    changes = differences([read_settings(checkpoint.path), tomllib.loads(config_as_toml(config))])
    usual, unset = {*keys_at_defaults(config)}, format_value(None)
    return [
        f"{key}: {old} -> {new}"
        for key, (old, new) in changes.items()
        if key != "output" and not (old == unset and key in usual)
    ]


def has_same_targets(checkpoint: Checkpoint, lora: LoraConfig) -> bool:
    """Whether the config asks for the targets that the checkpoint's asked for. Then the run goes
    on with those that they meant at the time."""
    before = read_settings(checkpoint.path).get("lora")
    if before is None or lora.start_from or not (checkpoint.path / ADAPTER_CONFIG).exists():
        return False
    options = before.get("options", {})
    is_same = all(options.get(key) == lora.options.get(key) for key in _TARGETING_OPTIONS)
    return is_same and before.get("targets") == lora.targets


def require_same_inputs(
    checkpoint: Checkpoint, prints: Mapping[str, Any], warn: Callable[[str], None]
) -> None:
    before = checkpoint.state["fingerprints"]
    (old_form, old_model), (form, model) = before["model"], prints["model"]
    if old_form == form and old_model != model:
        raise InputError(
            f"model: its weights are not those that {checkpoint.path} was trained from. Name the "
            "same model, with model.revision if it has been updated; or start again with "
            "--overwrite."
        )
    if before["data"] != prints["data"]:
        warn(
            f"The training data has changed since {checkpoint.path.name} ({before['data'][0]:,} "
            f"rows then, {prints['data'][0]:,} now), so rows may be repeated or passed over."
        )


def data_fingerprint(rows: Rows) -> list[int]:
    checksum = 0
    for index in range(0, len(rows), -(-len(rows) // _ROWS_COMPARED)):
        text = json.dumps(rows[index], skipkeys=True, default=lambda value: type(value).__name__)
        checksum = zlib.crc32(text.encode(), checksum)
    return [len(rows), checksum]


def model_fingerprint(network: Network, from_files: bool) -> list[Any]:
    """Of the weights that a checkpoint relies on, after the form in which they can be compared."""
    model, checksum, towers = network.model, 0, set(network.frozen.values())
    for parameter in model.parameters():
        # An object's trained weights have moved, and an adapter is in the checkpoint.
        is_fixed = not parameter.requires_grad and parameter not in towers
        if is_fixed or (from_files and not network.adapted):
            values = parameter.data.flatten()[:: max(1, parameter.numel() // _VALUES_COMPARED)]
            values = values_of(values).to("cpu", torch.float32)
            checksum = zlib.crc32(values.numpy().tobytes(), checksum)
    kinds = sorted({dtype_name(parameter.dtype) for parameter in model.parameters()})
    return [[*kinds, from_files, bool(network.adapted)], checksum]
