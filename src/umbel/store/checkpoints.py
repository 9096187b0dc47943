"""A run's checkpoints as folders: writing one whole, telling a damaged one, keeping a few."""

import json
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from umbel.errors import InputError
from umbel.store.folder import CHECKPOINTS
from umbel.system.atomic import remove, whole_folder, write_text, writing

WHOLE, SHARDED = 1, 2  # the versions of the format: in the second, files hold rows of a tensor
FORMAT_VERSION = SHARDED
STATE = "state.json"


class Damaged(InputError):
    """A checkpoint's files are not what was written."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]
    files: dict[str, int]  # the CRC-32 of each
    version: int = WHOLE

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def baseline(self) -> list[Any]:
        """That of its evaluation. A checkpoint's `merit` is its evaluation metric, signed so that
        higher is better, and only merits with the same baseline compare."""
        return self.state.get("baseline") or [None, 0]

    def verify(self) -> None:
        for name, checksum in self.files.items():
            if not (self.path / name).is_file() or checksum_of(self.path / name) != checksum:
                raise Damaged(f"{self.path} is damaged: {name} is missing or has changed.")


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        stored = json.loads((path / STATE).read_text(encoding="utf-8"))
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{path}: written by a newer umbel (format {version}). Upgrade umbel.")
        if version >= WHOLE and stored == _sealed(stored["state"], stored["files"], version):
            return Checkpoint(path, stored["state"], stored["files"], version)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        pass
    raise Damaged(f"{path} is damaged: {STATE} is missing or has changed.")


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._folder = run / CHECKPOINTS

    def paths(self) -> list[Path]:
        """Oldest first."""
        found = [p for p in self._folder.glob("step-*") if re.fullmatch(r"step-\d+", p.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    def readable(self) -> list[Checkpoint]:
        found = []
        for path in self.paths():
            with suppress(Damaged):
                found.append(read_checkpoint(path))
        return found

    def newest_whole(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """Damaged ones that are newer are set aside, but only if there is one to go on from."""
        damaged: list[tuple[Path, Damaged]] = []
        for path in reversed(self.paths()):
            try:
                checkpoint = read_checkpoint(path)
                checkpoint.verify()
            except Damaged as error:
                damaged.append((path, error))
                continue
            for other, why in damaged:
                with writing(other):
                    remove(aside := other.with_name(f"{other.name}.damaged"))
                    other.rename(aside)
                warn(f"{why} It is now {aside.name}; going on from {path.name}.")
            return checkpoint
        if damaged:
            raise InputError(
                f"{damaged[0][1]} No older checkpoint is whole. Restore one, or start again with "
                "--overwrite."
            )
        return None

    def best(self) -> Checkpoint | None:
        """By the metric and the baseline that the run last used. Of equals, the earliest."""
        return _best(self.readable())

    def write(
        self, state: dict[str, Any], fill: Callable[[Path], dict[str, int]], keep: int
    ) -> Path:
        """`fill` writes the tensors, unless this step's are there already. It returns the
        checksums of the files that hold shards."""
        path = self._folder / f"step-{state['step']}"
        if path.exists():
            before = read_checkpoint(path)
            write_text(path / STATE, json.dumps(_sealed(state, before.files, before.version)))
        else:
            for leftover in self._folder.glob(".step-*"):  # of a run that was killed
                remove(leftover)
            with whole_folder(path) as partial:
                shards = fill(partial)
                others = (file for file in sorted(partial.iterdir()) if file.name not in shards)
                files = shards | {file.name: checksum_of(file) for file in others}
                sealed = _sealed(state, files, SHARDED if shards else WHOLE)
                (partial / STATE).write_text(json.dumps(sealed), encoding="utf-8")
        found = self.readable()
        # The best before the scoring last changed stays too: nothing since compares with it.
        earlier = [each for each in found if each.baseline != found[-1].baseline]
        best = [each.path for each in (_best(found), _best(earlier)) if each]
        with writing(self._folder):
            for old in self.paths()[:-keep]:
                if old not in best:
                    remove(old)
        return path


def _best(found: list[Checkpoint]) -> Checkpoint | None:
    ranked = [each for each in found if are_rivals(each.state, found[-1].state)]
    return max(ranked, key=lambda each: each.state["merit"], default=None)


def are_rivals(state: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether `state` has a merit, and of the kind that `other` is ranked by."""
    same = all(state.get(key) == other.get(key) for key in ("metric", "baseline"))
    return same and state["merit"] is not None


def _sealed(state: dict[str, Any], files: dict[str, int], version: int) -> dict[str, Any]:
    checksum = zlib.crc32(json.dumps([state, files], sort_keys=True).encode())
    return {"format_version": version, "checksum": checksum, "files": files, "state": state}


def checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum
