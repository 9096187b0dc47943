"""Sources that the `datasets` library opens: Hub ids, and its own kinds of folder."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from umbel.config.data import SourceConfig
from umbel.errors import InputError

_HELD_OUT = "validation", "valid", "val", "dev", "eval", "test"


class Unreachable(InputError):
    """The Hub did not deliver a data set."""


def is_dataset_folder(folder: Path) -> bool:
    card = folder / "README.md"
    return is_saved(folder) or (card.is_file() and b"\nconfigs:" in card.read_bytes())


def load(source: SourceConfig, key: str) -> Any:
    """A `Dataset`, or a mapping from split to `Dataset`."""
    import datasets

    local = Path(source.path).expanduser()
    try:
        if is_saved(local):
            return datasets.load_from_disk(str(local))
        name = str(local) if local.is_dir() else source.path
        split = source.split or ("train" if key.startswith("data.train") else None)
        return datasets.load_dataset(name, source.config, split=split, revision=source.revision)
    except Exception as error:  # the Hub, fsspec and Arrow each have their own classes
        detail = " ".join(str(error).split())[:400].rstrip(".")
        if local.is_dir() or isinstance(error, ValueError):
            raise InputError(
                f"{key}: cannot load {source.path}: {detail}. Check its `config` and `split`."
            ) from error
        raise Unreachable(
            f"{key}: there is no file or folder {source.path}, and it did not load from the Hub: "
            f"{detail}. Check the spelling, the connection and your login (`hf auth login`)."
        ) from error


def choose_split(available: Collection[str], asked: str | None, key: str) -> str:
    """The name of the split to read. `asked` may have a slice after the name."""
    usual = ("train",) if key.startswith("data.train") else _HELD_OUT
    names = (asked.partition("[")[0],) if asked else usual
    for name in names:
        if name in available:
            return name
    raise InputError(
        f"{key}: there is no split {names[-1]!r} (found {list(available)}). "
        'Name one, as in { path = "...", split = "NAME" }.'
    )


def split_indices(spec: str, sizes: Mapping[str, int], key: str) -> range:
    """The rows that a spec such as `train[:10%]` selects, by the rules of `datasets`."""
    from datasets import ReadInstruction

    try:
        (part,) = ReadInstruction.from_spec(spec).to_absolute(sizes)
    except (ValueError, AssertionError) as error:
        raise InputError(
            f"{key}: cannot read the split {spec!r}: {error} Write it as in train[:10%]."
        ) from None
    return range(sizes[part.splitname])[part.from_ : part.to]


def is_saved(path: str | Path) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    folder = Path(path).expanduser()
    has_state = (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    return has_state or (folder / "dataset_dict.json").is_file()
