"""A run's folder: its files, their format, and not overwriting another run."""

import json
import math
import shutil
import tomllib
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from umbel.config import Config
from umbel.config.files import config_as_toml
from umbel.errors import InputError
from umbel.store.logs import cut_after
from umbel.system.atomic import flush, remove, write_text, writing

FORMAT_VERSION = 1
ABOUT, CONFIG, FINAL, REPORT = "run.json", "config.toml", "final", "report.html"
METRICS, COMPLETIONS, FINDINGS = LOGS = "metrics.jsonl", "completions.jsonl", "findings.jsonl"
UNSOLVED, THUMBNAILS = "unsolved.jsonl", "thumbnails"
CHECKPOINTS, TENSORBOARD = "checkpoints", "tensorboard"
ADAPTER_CONFIG = "adapter_config.json"  # PEFT's, beside an adapter's weights
_RUN_FILES = ABOUT, CONFIG, *LOGS, UNSOLVED, FINAL, REPORT
_RUN_PATTERNS = (
    f"{CHECKPOINTS}/step-*",
    f"{TENSORBOARD}/events.out.tfevents.*",
    f"{THUMBNAILS}/{'[0-9a-f]' * 16}.jpg",
)


class RunFolder:
    """Nothing is written or removed until the first record. So a run that fails early destroys no
    earlier run, and leaves nothing that the next try would have to `--overwrite`."""

    def __init__(self, config: Config, overwrite: bool, resume: bool) -> None:
        if resume and overwrite:
            raise InputError("--resume keeps a run and --overwrite replaces it. Choose one.")
        if resume and config.output is None:
            raise InputError("--resume: no folder is named to resume. Set output=FOLDER.")
        self.started = datetime.now().astimezone()
        self.started_in = Path.cwd()
        self._given = Path(config.output or f"runs/{self.started:%Y%m%d-%H%M%S}").expanduser()
        self.path = self.started_in / self._given  # a reward may change the working directory
        self._named, self._overwrite, self._resume = config.output is not None, overwrite, resume
        self._config: Config | None = None  # until the folder is opened with it
        self.is_open = False
        self.about: dict[str, Any] = {}
        if self._named:
            self._check()
        self.id = uuid.uuid4().hex[:12]  # how trackers and vLLM know the run
        if self.resuming:
            earlier = read_about(self.path)
            self.started = datetime.fromisoformat(earlier["started"])
            self.id = earlier.get("id", self.id)
        self._require_inputs_elsewhere(config)

    @property
    def resuming(self) -> bool:
        return self._resume and (self.path / ABOUT).exists()

    @contextmanager
    def claimed(self) -> Iterator[None]:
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
            try:
                yield
            finally:
                if not self.is_open and not self._named:  # ours alone, and nothing came of it
                    shutil.rmtree(self.path, ignore_errors=True)

    def begin(self, config: Config, about: dict[str, Any]) -> None:
        output = self._given if self._named else self._given.with_name(self.path.name)
        self._config = config.model_copy(update={"output": str(output)})
        opening = {"format_version": FORMAT_VERSION, "started": self.started.isoformat()}
        self.about = opening | {"id": self.id, "started_in": str(self.started_in)} | about

    def resume_from(self, step: int, evaluated: bool) -> list[str]:
        """Instead of replacing the run, cut its logs back. Returns those with a torn last line."""
        with writing(self.path):
            torn = [name for name in LOGS if cut_after(self.path / name, step, evaluated)]
        self._open(replacing=False)
        return torn

    def append(self, name: str, lines: Iterable[Any]) -> None:
        self._open()
        text = _json_lines(lines)
        with writing(self.path / name), (self.path / name).open("ab") as file:
            file.write(text.encode())

    def replace(self, name: str, lines: Iterable[Any]) -> None:
        self._open()
        write_text(self.path / name, _json_lines(lines))

    def flush_logs(self) -> None:
        with writing(self.path):
            for name in LOGS:
                flush(self.path / name)

    def describe(self, **about: Any) -> None:
        """Add to `run.json`."""
        self._open()
        self.about |= about
        write_text(self.path / ABOUT, json.dumps(self.about, indent=2) + "\n")

    def _open(self, replacing: bool = True) -> None:
        if self.is_open:
            return
        assert self._config is not None
        self.is_open = True
        if replacing:
            was_a_run = (self.path / ABOUT).exists()
            inner = [p for pattern in _RUN_PATTERNS if was_a_run for p in self.path.glob(pattern)]
            with writing(self.path):
                for path in (*inner, *reversed(self._present())):  # `run.json` last
                    remove(path)
        self.describe()
        write_text(self.path / CONFIG, config_as_toml(self._config))

    def _present(self) -> list[Path]:
        return [self.path / name for name in _RUN_FILES if (self.path / name).exists()]

    def _check(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"output: {self.path} is a file. Name a folder.")
        present = self._present()
        foreign = [] if self.path / ABOUT in present else [*self.path.glob(_RUN_PATTERNS[0])]
        if foreign := foreign or (present if present == [self.path / CONFIG] else []):
            raise InputError(
                f"output: a run would replace {foreign[0]}, which no run wrote. "
                "Choose another folder, or rename that."
            )
        if present and not self._overwrite and not self.resuming:
            raise InputError(
                f"output: {self.path} already holds a run ({', '.join(p.name for p in present)}). "
                "Pass --resume (resume=True) to go on with it or --overwrite (overwrite=True) to "
                "replace it, or choose another folder."
            )

    def _require_inputs_elsewhere(self, config: Config) -> None:
        sources = config.data.sources("train").values()
        ours = {(self.path / name).resolve() for name in (FINAL, COMPLETIONS)}
        inputs = {
            "model": ([config.model.path], ours),
            "adapter": ([config.lora and config.lora.start_from], {*ours, self.path.resolve()}),
            "data": ([source.path for source in sources], ours),
        }
        for what, (names, replaced) in inputs.items():
            if any(
                isinstance(n, str) and (self.started_in / n).resolve() in replaced for n in names
            ):
                raise InputError(
                    f"output: the run would replace its own {what}. Choose another folder."
                )


def _json_lines(lines: Iterable[Any]) -> str:
    return "".join(json.dumps(plain(line)) + "\n" for line in lines)


def read_about(path: Path) -> dict[str, Any]:
    try:
        about = json.loads((path / ABOUT).read_text(encoding="utf-8"))
        version = about["format_version"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path}: no readable {ABOUT} here. Name the folder of a run.") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{path}: written by a newer umbel (format {version}). Upgrade umbel.")
    return about


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{file}: not valid JSON ({error}). Restore it.") from None


def read_settings(path: Path) -> dict[str, Any]:
    """The `config.toml` of a run or a checkpoint, unchecked: it may name Python objects."""
    try:
        return tomllib.loads((path / CONFIG).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path / CONFIG}: cannot read it ({error}). Restore it.") from None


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


def plain(value: Any) -> Any:
    """`value` in types that every JSON reader takes: no NaN, objects as their text, and images
    named."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str) and value.startswith("data:image/"):
        return f"<an image of {len(value):,} characters>"
    if value is None or isinstance(value, str | int):
        return value
    if hasattr(value, "getpixel"):
        return getattr(value, "filename", "") or f"<an image of {value.width}x{value.height}>"
    if isinstance(value, bytes) and len(value) > 64:
        return f"<{len(value):,} bytes>"
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)
