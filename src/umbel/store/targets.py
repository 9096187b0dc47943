"""What a command is run on: a run, a checkpoint, a model, an adapter or a config."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from umbel.config import Config, load_config
from umbel.config.environment import LIMITS
from umbel.config.files import read_config_file
from umbel.config.overrides import as_table
from umbel.config.table import OBJECT_PREFIX, as_list
from umbel.errors import InputError
from umbel.store.baselines import best_value
from umbel.store.checkpoints import STATE, Checkpoint, Checkpoints, read_checkpoint
from umbel.store.folder import (
    ABOUT,
    ADAPTER_CONFIG,
    COMPLETIONS,
    FINAL,
    METRICS,
    read_about,
    read_json,
    read_settings,
)
from umbel.store.logs import lines_of_step, read_lines
from umbel.store.prompting import read_prompting
from umbel.store.runs_as_models import with_run_as_model
from umbel.store.working_folder import anchored

_SOURCE_KEYS = "train", "eval", "eval_share", "transform", "workers", "target", "curriculum"


@dataclass(frozen=True)
class Target:
    settings: dict[str, Any]  # a config's keys, unchecked; `model` and `lora` lead to the weights
    started: datetime
    checkpoint: Checkpoint | None = None  # weights to lay over those
    run: Path | None = None

    @property
    def step(self) -> int:
        """How many steps these weights have trained for."""
        if self.checkpoint or not self.run:
            return self.checkpoint.step if self.checkpoint else 0
        logged = (line["step"] for line in read_lines(self.run / METRICS))
        return read_about(self.run).get("final_step") or max(logged, default=0)

    def trained_with(self) -> dict[str, Any]:
        """The config that these weights, which are a run's or a checkpoint's, were trained with."""
        path = self.checkpoint.path if self.checkpoint else self.run
        assert path is not None
        return stored_settings(path, self.run)

    def for_answering(self, overrides: Sequence[str] = (), episodes: bool = False) -> Config:
        """A config for answering prompts. The run's data and rewards need not exist any more. With
        `episodes` it has the environment of the first source."""
        formatted = {
            k: v for k, v in as_table(self.settings, "data").items() if k not in _SOURCE_KEYS
        }
        sampling = {"replace_flat": False, "max_prompts": None}
        kept = {key: self.settings.get(key) for key in ("model", "lora", "memory")}
        kept |= {key: self.settings[key] for key in ("seed", "dtype") if key in self.settings}
        kept["sampling"] = as_table(self.settings, "sampling") | sampling
        if episodes:
            kept["environment"] = self._first_environment()
        config = load_config(kept | {"data": formatted | {"train": []}}, overrides)
        return with_run_as_model(config, lambda _text: None)

    def _first_environment(self) -> Any:
        first = next(iter(as_list(as_table(self.settings, "data").get("train"))), None)
        if not isinstance(first, dict) or "path" not in first or not first.get("environment"):
            return self.settings.get("environment")
        shared = as_table(self.settings, "environment")
        return {k: shared[k] for k in LIMITS if k in shared} | as_table(first, "environment")

    def for_scoring(
        self, overrides: Sequence[str], held_out: bool, keys: Mapping[str, Any] | None = None
    ) -> Config:
        """A config with only the data that is needed: the held-out rows, or the training ones."""
        data = as_table(self.settings, "data")
        if not held_out:
            data.pop("eval", None)
        elif not data.get("eval_share") or any(each.startswith("data.eval=") for each in overrides):
            data["train"] = []
        if not as_table(self.settings, "environment").get("use"):  # which may make the prompts
            data.setdefault("train", [])
        config = load_config(self.settings | {"data": data}, overrides, keys)
        return with_run_as_model(config, lambda _text: None)

    def with_logged_held_out(self, note: Callable[[str], None]) -> "Target":
        """Held-out rows that were passed in Python are not in the config, but they are logged."""
        data = as_table(self.settings, "data")
        source = data.get("eval") or (data.get("eval_share") and data.get("train"))
        if not self.run or OBJECT_PREFIX not in str(source):
            return self
        if not (rows := [line["row"] for line in lines_of_step(self.run / COMPLETIONS, 0)]):
            return self
        own, *others = (
            {k: each[k] for k in ("prompt", "system") if isinstance(each, dict) and k in each}
            for each in (source if isinstance(source, list) else [source])
        )
        if any(each != own for each in others):
            raise InputError(
                "data.eval: the held-out rows were passed in Python, from sources with different "
                "prompts. Save one to a file, and name it with --data FILE."
            )
        note(f"The held-out rows were passed in Python. Reading them from {COMPLETIONS}.")
        data = {key: value for key, value in data.items() if key not in _SOURCE_KEYS} | own
        return replace(self, settings=self.settings | {"data": data | {"eval": rows}})


def open_target(
    name: str, which: str | None, given: Mapping[str, Any] | None, note: Callable[[str], None]
) -> Target:
    """`which` is "best", "last" or a step. `given` has every key but the model's."""
    path = Path(name).expanduser()
    run = path.parent if path.name == FINAL and (path.parent / ABOUT).exists() else path
    if (run / ABOUT).exists():
        target = _of_run(run, which, note)
    elif which:
        raise InputError(f"--checkpoint: {name} is not the folder of a run. Name one.")
    elif (path / STATE).exists() or (path.parent.parent / ABOUT).exists():
        parent = path.parent.parent
        target = _of_checkpoint(
            read_checkpoint(path), parent if (parent / ABOUT).exists() else None
        )
    else:
        target = Target(_settings_of(name, path), datetime.now().astimezone())
    if given is None:
        return target
    model = as_table(target.settings, "model")
    if not target.run:
        model = {k: v for k, v in as_table(given, "model").items() if k != "revision"} | model
    return replace(
        target, settings={**given} | {"model": model, "lora": target.settings.get("lora")}
    )


def stored_settings(path: Path, run: Path | None) -> dict[str, Any]:
    """The config of a run or of its checkpoint, with paths that hold in this working directory."""
    settings = read_settings(path)
    return anchored(settings, run, read_about(run).get("started_in")) if run else settings


def _settings_of(name: str, path: Path) -> dict[str, Any]:
    if path.is_file():
        return read_config_file(path)
    if not (path / ADAPTER_CONFIG).exists():
        return {"model": name} | read_prompting(name)
    base = read_json(path / ADAPTER_CONFIG).get("base_model_name_or_path")
    own_tokenizer = {"tokenizer": name} if (path / "tokenizer_config.json").exists() else {}
    model = {"path": base or f"{OBJECT_PREFIX}a model>"} | own_tokenizer
    return {"model": model, "lora": {"start_from": name}} | read_prompting(name)


def _of_run(run: Path, which: str | None, note: Callable[[str], None]) -> Target:
    about, checkpoints = read_about(run), Checkpoints(run)
    # In a run that was resumed and then killed, `final` is older than the checkpoints.
    is_newest = about.get("status") in ("finished", "stopped") or not checkpoints.paths()
    is_last = about.get("final_step") == about.get("steps")
    if (which is None or (which == "last" and is_last)) and is_newest and (run / FINAL).is_dir():
        settings = _with_final(stored_settings(run, run), run / FINAL, weights=True)
        return Target(settings, datetime.fromisoformat(about["started"]), None, run)
    checkpoint = _choose_checkpoint(run, checkpoints, which or "last", note)
    note(f"Using the weights of step {checkpoint.step}, in {checkpoint.path}")
    return _of_checkpoint(checkpoint, run)


def _choose_checkpoint(
    run: Path, checkpoints: Checkpoints, which: str, note: Callable[[str], None]
) -> Checkpoint:
    paths = {path.name.removeprefix("step-"): path for path in checkpoints.paths()}
    if not paths:
        raise InputError(f"{run}: the run has saved no such weights yet, and has no checkpoint.")
    if which == "best":
        if not (best := checkpoints.best()):
            raise InputError(
                f"--checkpoint best: no checkpoint of {run} was evaluated. Choose last, and set "
                "data.eval for the next run."
            )
        if caveat := best_value(best, read_lines(run / METRICS)).caveat:
            note(caveat)
        return best
    step = list(paths)[-1] if which == "last" else which.removeprefix("step-")
    if step not in paths:
        raise InputError(
            f"--checkpoint: there is no {which!r}. Use best, last, {', '.join(paths)}."
        )
    return read_checkpoint(paths[step])


def _of_checkpoint(checkpoint: Checkpoint, run: Path | None) -> Target:
    checkpoint.verify()
    settings = stored_settings(checkpoint.path, run)
    settings.pop("lora", None)  # the checkpoint has the adapter's own settings
    has_adapter = (checkpoint.path / ADAPTER_CONFIG).exists()
    if run and (run / FINAL).is_dir():  # it outlives the model that the run began with
        settings = _with_final(settings, run / FINAL, weights=not has_adapter)
    started = datetime.fromisoformat(checkpoint.state["started"])
    return Target(_without_device(settings), started, checkpoint, run)


def _with_final(settings: dict[str, Any], final: Path, weights: bool) -> dict[str, Any]:
    settings["model"]["tokenizer"] = str(final)
    settings["data"].pop("chat_template", None)  # that tokenizer has it
    if weights and (final / ADAPTER_CONFIG).exists():
        settings["lora"] = {"start_from": str(final), "check_base": False}
    elif weights:
        settings["model"] |= {"path": str(final), "revision": None}
    return _without_device(settings)


def _without_device(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the device and any half precision, which were chosen for the machine that trained."""
    unwanted = ["device"] if settings.get("dtype") == "float32" else ["device", "dtype"]
    return {key: value for key, value in settings.items() if key not in unwanted}
