"""Named tensors in safetensors files of bounded size, whole or as each process's rows."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from umbel.distributed.world import World
from umbel.model.lazy import lazy_file
from umbel.store.checkpoints import checksum_of
from umbel.system.atomic import writing

FILE_BYTES = 2**31  # a file's tensors are all in host memory at once
_PLACES = "DCP_SHARDING_INFO"  # in a file's metadata: where each of its tensors lies in the whole
WRITES_SHARDS = torch.__version__ >= (2, 9)  # type: ignore[operator]


def write_tensors(folder: Path, kind: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """As `<kind>-1.safetensors` and so on."""
    held: dict[str, Tensor] = {}
    addresses, size, files = set(), 0, 0
    for name, tensor in tensors:
        if held and size + tensor.nbytes > FILE_BYTES:
            files += 1
            save_file(held, folder / f"{kind}-{files}.safetensors")
            held, size = {}, 0
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        held[name] = tensor.clone() if address in addresses else tensor  # it refuses shared memory
        addresses.add(address)
        size += tensor.nbytes
    if held:
        save_file(held, folder / f"{kind}-{files + 1}.safetensors")


def write_shards(
    folder: Path, kind: str, tensors: Mapping[str, Tensor], world: World
) -> dict[str, int]:
    """Every process calls it, and writes its own part of each `DTensor` as
    `<kind>-<rank>-1.safetensors` and so on. Returns the checksums of all those files."""
    dcp: Any = import_module("torch.distributed.checkpoint")  # it takes a second
    numbers, number, size = {}, 1, 0
    for name, tensor in tensors.items():
        own = tensor.numel() * tensor.itemsize // world.size
        number, size = (
            (number + 1, own) if size and size + own > FILE_BYTES else (number, size + own)
        )
        numbers[name] = number

    def name_own() -> dict[str, int]:
        with writing(folder):
            files = sorted(folder.glob(f"shard-{world.rank + 1:05}-*"))
            names = (f"{kind}-{world.rank}-{n}.safetensors" for n in range(1, len(files) + 1))
            return {
                name: checksum_of(file.rename(folder / name))
                for file, name in zip(files, names, strict=True)
            }

    with writing(folder):
        try:
            writer = dcp.HuggingFaceStorageWriter(str(folder), numbers, save_distributed=True)
            dcp.save(dict(tensors), storage_writer=writer)
        except dcp.CheckpointException as error:  # which every process has
            raise next(iter(error.failures.values()))[0] from None
    return {name: value for each in world.together(name_own) for name, value in each.items()}


def read_tensors(folder: Path, kind: str) -> dict[str, Tensor]:
    """Lazy and whole, however they were written. A slice of rows reads only those."""
    parts = defaultdict[str, list[tuple[list[int], Tensor]]](list)
    for path in sorted(folder.glob(f"{kind}-*.safetensors")):
        with safe_open(path, "pt") as file:
            places = json.loads((file.metadata() or {}).get(_PLACES, "{}"))
        for name, tensor in lazy_file(path).items():
            parts[name].append((places[name]["saved_offsets"] if places else [], tensor))
    ordered = {
        name: [t for _, t in sorted(each, key=lambda part: part[0])] for name, each in parts.items()
    }
    return {name: torch.cat(each) if each[1:] else each[0] for name, each in ordered.items()}
