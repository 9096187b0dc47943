"""Write the weights and the tokenizer, merged if asked, and push them to the Hub."""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from huggingface_hub import HfApi

from umbel.commands.exporting.card import MARK, model_card
from umbel.errors import InputError, TrainingError
from umbel.model.loading import end_of_turn_ids, load_named_tokenizer
from umbel.model.network import Network
from umbel.model.originals import PROCESSOR_FILES, reads_images
from umbel.model.rescaling import no_rescaling
from umbel.model.saving import save_network
from umbel.runtime.loaded import adapter_for, network_for, tokenizer_for
from umbel.store.folder import ADAPTER_CONFIG, FINAL
from umbel.store.prompting import GENERATION_CONFIG, with_prompting
from umbel.store.targets import Target
from umbel.system.atomic import whole_folder

# Left in a repository, an earlier model's would be loaded in place of the new files, or over them.
_REPLACED = [
    *("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*", ADAPTER_CONFIG),
    *("config.json", GENERATION_CONFIG, "chat_template.*", "additional_chat_templates/*"),
    *("tokenizer.*", "added_tokens.json", "special_tokens_map.json", *PROCESSOR_FILES),
]


def export(
    target: Target,
    output: Path,
    merge: bool,
    dtype: str | None,
    overrides: Sequence[str],
    note: Callable[[str], None],
) -> str:
    """Returns what was written: "adapter" or "model"."""
    if not target.run and not target.checkpoint:
        raise InputError("umbel export takes the folder of a run or of a checkpoint. Name one.")
    weights = target.checkpoint.path if target.checkpoint else (target.run or Path()) / FINAL
    has_adapter = (weights / ADAPTER_CONFIG).exists()
    if merge and not has_adapter:
        note("This run trained all weights, so there is nothing to merge.")
    kind = "adapter" if has_adapter and not merge else "model"
    with whole_folder(output) as folder:
        if target.checkpoint or dtype or overrides or (merge and has_adapter):
            _convert(target, folder, merge, dtype, overrides, note)
        else:
            shutil.copytree(weights, folder, dirs_exist_ok=True)
        _record_prompting(target, folder, note)
        has_template = any(folder.glob("*chat_template*"))
        card = model_card(target, kind, output.name, has_template, reads_images(folder))
        (folder / "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")
    return kind


def require_room(output: Path, overwrite: bool) -> None:
    """Only an earlier export is ever replaced."""
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        if output.resolve() == Path.cwd():
            raise InputError("--output: it is the working directory. Name a new folder.")
        return
    card = output / "README.md"
    if not card.is_file() or MARK not in card.read_text(encoding="utf-8", errors="replace"):
        raise InputError(f"--output: {output} is not empty, and no export. Name a new folder.")
    if not overwrite:
        raise InputError(f"--output: {output} holds an export. Pass --overwrite to replace it.")


def push(
    folder: Path,
    repository: str,
    public: bool,
    kept: Path,
    token: str | None = None,
    message: str = "umbel export",
    revision: str | None = None,
) -> str:
    """Returns its address. `kept` is where the model stays if that fails."""
    api = HfApi(token=token) if token else HfApi()
    try:
        address = api.create_repo(repository, private=not public, exist_ok=True)
        if revision:
            api.create_branch(address.repo_id, branch=revision, exist_ok=True)
        api.upload_folder(
            repo_id=address.repo_id,
            folder_path=folder,
            commit_message=message,
            revision=revision,
            delete_patterns=_REPLACED,
        )
    except Exception as error:  # the Hub's client, and the network's
        why = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise TrainingError(
            f"--push: {repository} did not take it: {why} Check the name, the connection and your "
            f"login (`hf auth login`). The model is whole in {kept}."
        ) from None
    return str(address)


def _record_prompting(target: Target, folder: Path, note: Callable[[str], None]) -> None:
    settings, file = target.trained_with(), folder / GENERATION_CONFIG
    generation = with_prompting(json.loads(file.read_bytes()) if file.exists() else {}, settings)
    if settings["sampling"].get("end_of_turn"):
        tokenizer = load_named_tokenizer(str(folder), "model.tokenizer")
        declared = generation.get("eos_token_id") or []
        ends = {*([declared] if isinstance(declared, int) else declared), tokenizer.eos_token_id}
        generation["eos_token_id"] = sorted((ends | end_of_turn_ids(tokenizer)) - {None})
    file.write_text(json.dumps(generation, indent=2) + "\n", encoding="utf-8")
    if generation.get("stop_strings"):
        note("It has stop strings, for which transformers' generate needs tokenizer=.")


def _convert(
    target: Target,
    folder: Path,
    merge: bool,
    dtype: str | None,
    overrides: Sequence[str],
    note: Callable[[str], None],
) -> None:
    if merge and (bits := target.settings["model"].get("quantize")):
        note(f"The adapter was trained on a {bits} base, and is merged into the unquantized one.")
    config = target.for_answering(
        [*overrides, "dtype=float32", "device=cpu", "model.quantize=null"]
    )
    with (
        network_for(
            config, adapter_for(config, note), note, target.checkpoint, lazily=True
        ) as network,
        no_rescaling(network.model),
    ):
        written = network
        if merge and network.adapted:
            from umbel.model.merging import merged  # PEFT takes a second to import

            written = Network(merged(network))
        stored = getattr(torch, dtype or "float32")
        if not written.adapted:
            for each in written.model.parameters():  # the saved config names their dtype
                each.data = _cast(each.data, stored)
        tokenizer = tokenizer_for(config)
        save_network(written, tokenizer, lambda t: _cast(t, stored), folder, rounded=True)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
