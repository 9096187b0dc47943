"""Write a trained model or adapter so that stock transformers or PEFT loads it."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load, save_file
from torch import Tensor
from transformers import GenerationConfig

from umbel.model.lazy import values_of
from umbel.model.loading import no_progress_bars
from umbel.model.network import Network
from umbel.model.originals import PROCESSOR_TEMPLATE, processor_files, unrounded_towers
from umbel.model.rescaling import undo_rescaling
from umbel.store.prompting import GENERATION_CONFIG, without_prompting

Stored = Callable[[Tensor], Tensor]  # what is written for a tensor, such as its fp32 master
State = dict[str, Tensor]

PIECE_BYTES = 600_000_000  # a file is closed after the layer with which it reaches this
_WEIGHTS = "model.safetensors"


def save_network(
    network: Network,
    tokenizer: Any,
    stored: Stored,
    folder: Path,
    untied: bool = False,
    rounded: bool = False,
) -> None:
    """`untied` writes a tied tensor under each of its names. Unless they are to stay `rounded`,
    towers are written as they were stored. Without a tokenizer it is for a sampler, which needs
    neither that nor a processor."""
    model = network.model
    undo_rescaling(model)

    def unrounded(state: State) -> State:
        return state if tokenizer is None or rounded else state | unrounded_towers(model, state)

    with no_progress_bars():
        if network.adapted:
            _save_adapter(network, stored, folder)
        else:
            found = pieces(model, lambda tensor: values_of(stored(tensor)).cpu(), untied)
            _save_model(model, map(unrounded, found), folder)
    if tokenizer is not None:
        _save_processor(network.model, tokenizer, folder)


def pieces(model: Any, stored: Stored, untied: bool) -> Iterator[State]:
    """The state dict in parts, each of which is read when it is asked for. A layer is never
    split, since its tensors may be stored fused, and tied tensors stay together."""
    layers = defaultdict[str, dict[Tensor, list[str]]](dict)
    names = defaultdict[Tensor, list[str]](list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[tensor].append(name)
        layers[_layer_of(names[tensor][0])][tensor] = names[tensor]
    piece: State = {}
    for layer in layers.values():
        for tensor, (first, *others) in layer.items():
            piece[first] = stored(tensor).detach()
            piece |= {name: piece[first].clone() if untied else piece[first] for name in others}
        if sum(each.nbytes for each in {*piece.values()}) >= PIECE_BYTES:
            yield piece
            piece.clear()
    if piece:
        yield piece


def _layer_of(name: str) -> str:
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else ".".join(name.split(".")[:-2])


def _save_processor(model: Any, tokenizer: Any, folder: Path) -> None:
    for file in processor_files(model):
        # A processor refuses that file beside a folder of named templates.
        if file.name != PROCESSOR_TEMPLATE or not isinstance(tokenizer.chat_template, dict):
            (folder / file.name).write_bytes(file.read_bytes())
    tokenizer.save_pretrained(folder)


def _save_adapter(network: Network, stored: Stored, folder: Path) -> None:
    every = network.adapted.state_dict(keep_vars=True)
    once = {each: stored(each).detach() for each in dict.fromkeys(every.values())}
    once |= {each: values_of(values).cpu() for each, values in once.items() if each.requires_grad}
    state = {name: once[each] for name, each in every.items()}
    name = network.adapted.active_adapter
    network.adapted.save_pretrained(
        folder,
        state_dict=state,
        selected_adapters=[name],
        # "auto" asks the Hub whether the user has resized the vocabulary.
        save_embedding_layers=False if network.attached else "auto",
    )
    (folder / "README.md").unlink(missing_ok=True)  # an empty form
    if name != "default":
        for file in (folder / name).iterdir():
            file.rename(folder / file.name)
        (folder / name).rmdir()
    if unfrozen := network.trained_beside_the_adapter():  # PEFT loads these, but saves none
        file = folder / "adapter_model.safetensors"
        tensors = load(file.read_bytes()) | {each: state[each].clone() for each in unfrozen}
        save_file(tensors, file, {"format": "pt"})


def _save_model(model: Any, states: Iterable[State], folder: Path) -> None:
    files: list[Path] = []
    # Many published generation configs fail the check that saving makes; it must not cost the run.
    generation_config, model.generation_config = model.generation_config, GenerationConfig()
    try:
        for state in states:
            model.save_pretrained(folder, state_dict=state, max_shard_size=2**62)
            state.clear()
            files.append((folder / _WEIGHTS).rename(folder / f"{len(files)}.piece"))
    finally:
        model.generation_config = generation_config
    written = without_prompting(json.loads(generation_config.to_json_string()))
    (folder / GENERATION_CONFIG).write_text(json.dumps(written, indent=2) + "\n", encoding="utf-8")
    _name_pieces(files, folder)


def _name_pieces(files: list[Path], folder: Path) -> None:
    """As transformers names the files of a large model, with their index."""
    (listing := folder / f"{_WEIGHTS}.index.json").unlink(missing_ok=True)
    if len(files) == 1:
        files[0].rename(folder / _WEIGHTS)
        return
    places, total = dict[str, str](), sum(file.stat().st_size for file in files)
    for number, file in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        with safe_open(file.rename(folder / name), "pt") as stored:
            places |= dict.fromkeys(stored.keys(), name)
    index = {"metadata": {"total_size": total}, "weight_map": places}
    listing.write_text(json.dumps(index, indent=2), encoding="utf-8")
