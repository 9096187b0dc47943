"""A run's folder: its files, their format, and not overwriting another run."""

import json
import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from umbel.config import Config
from umbel.config.files import config_as_toml
from umbel.errors import InputError

FORMAT_VERSION = 1
ABOUT, CONFIG, FINAL = "run.json", "config.toml", "final"
METRICS, COMPLETIONS = "metrics.jsonl", "completions.jsonl"
_OURS = ABOUT, CONFIG, METRICS, COMPLETIONS, FINAL


class RunFolder:
    """Nothing is written or removed until the first record, so a run that fails early costs
    neither the run it was to replace nor an `--overwrite` on the next try."""

    def __init__(self, config: Config, overwrite: bool, started: datetime) -> None:
        self.path = Path(config.output or f"runs/{started:%Y%m%d-%H%M%S}").expanduser()
        self._named = config.output is not None
        self._overwrite, self._started = overwrite, started
        self._opening: tuple[Config, dict[str, Any]] | None = None
        self._about: dict[str, Any] = {}
        if self._named:
            self._check()
        final = (self.path / FINAL).resolve()
        if isinstance(config.model.path, str) and Path(config.model.path).resolve() == final:
            raise InputError("output: the run would replace its own model. Choose another folder.")

    @contextmanager
    def claimed(self, config: Config, about: dict[str, Any]) -> Iterator[None]:
        """Hold the folder for one run. The lock dies with the process."""
        try:
            self.path = self.path if self._named else _new_folder(self.path)
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"output: another run is writing to {self.path}. Choose another folder."
            ) from None
        except OSError as error:
            raise InputError(
                f"output: cannot write to {self.path}: {error.strerror}. Choose another folder."
            ) from None
        with lock:
            self._check()
            self._opening = config.model_copy(update={"output": str(self.path)}), about
            try:
                yield
            finally:
                if self._opening and not self._named:  # it is ours alone, and nothing came of it
                    shutil.rmtree(self.path, ignore_errors=True)

    def append(self, name: str, lines: Iterable[Any]) -> None:
        self._open()
        text = "".join(json.dumps(_plain(line)) + "\n" for line in lines)
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(text)

    def describe(self, **about: Any) -> None:
        """Add to `run.json`."""
        self._open()
        self._about |= about
        partial = self.path / f".{ABOUT}.partial"
        partial.write_text(json.dumps(self._about, indent=2) + "\n", encoding="utf-8")
        partial.replace(self.path / ABOUT)

    def _open(self) -> None:
        if self._opening is None:
            return
        (config, about), self._opening = self._opening, None
        for path in self._present():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        self.describe(format_version=FORMAT_VERSION, started=self._started.isoformat(), **about)
        (self.path / CONFIG).write_text(config_as_toml(config), encoding="utf-8")

    def _present(self) -> list[Path]:
        return [self.path / name for name in _OURS if (self.path / name).exists()]

    def _check(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"output: {self.path} is a file. Name a folder.")
        present = self._present()
        if present == [self.path / CONFIG]:
            raise InputError(
                f"output: a run would replace {present[0]}, which no run wrote. "
                "Choose another folder, or rename that file."
            )
        if present and not self._overwrite:
            raise InputError(
                f"output: {self.path} already holds a run ({', '.join(p.name for p in present)}). "
                "Choose another folder, or pass --overwrite (overwrite=True) to replace it."
            )


def read_about(path: Path) -> dict[str, Any]:
    try:
        about = json.loads((path / ABOUT).read_text(encoding="utf-8"))
        version = about["format_version"]
    except (OSError, ValueError, KeyError):
        raise InputError(f"{path}: no readable {ABOUT} here. Name the folder of a run.") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{path}: written by a newer umbel (format {version}). Upgrade umbel.")
    return about


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The whole lines of a log. A last one that is still being written is left out."""
    with path.open(encoding="utf-8", newline="\n") as file:
        yield from (json.loads(line) for line in file if line.endswith("\n"))


def _new_folder(wanted: Path) -> Path:
    """Make `wanted`, or the same with a number if another run started in the same second."""
    path, number = wanted, 1
    while True:
        try:
            path.mkdir(parents=True)
            return path
        except FileExistsError:
            number += 1
            path = wanted.with_name(f"{wanted.name}-{number}")


def _plain(value: Any) -> Any:
    """`value` in types that every JSON reader takes: no NaN, and objects as their text."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)
