"""A run, as Python sees it."""

import copy
import html
import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from umbel.config import Config
from umbel.config.files import config_as_toml
from umbel.config.table import OBJECT_PREFIX
from umbel.errors import InputError
from umbel.groups import Completion, Messages, Row
from umbel.monitoring.report.page import page
from umbel.store.folder import COMPLETIONS, FINDINGS, METRICS, read_about
from umbel.store.logs import read_lines
from umbel.store.targets import Target, open_target
from umbel.system.terminal import ConsolePrinter

if TYPE_CHECKING:
    from umbel.commands.sample import Answer


class Run:
    """The run stored in the folder `path`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._point_at(Path(path))
        read_about(self.path)

    def _point_at(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self._base: Any = None  # a model object under the run's adapter, which no file holds
        self._environment: Any = None  # as it was given in Python, which no file holds either
        self._given: dict[str, Any] = {}  # the config's tables, with the objects that were in them
        self._loaded = ExitStack()
        self._answer: Answer | None = None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str:
        report = html.escape(page([self.path]))
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{report}"></iframe>'

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`: one per step and one per evaluation."""
        return list(read_lines(self.path / METRICS))

    @property
    def completions(self) -> list[dict[str, Any]]:
        """The lines of `completions.jsonl`: one per group."""
        return list(read_lines(self.path / COMPLETIONS))

    @property
    def findings(self) -> list[dict[str, Any]]:
        """The lines of `findings.jsonl`: one per thing that went wrong."""
        return list(read_lines(self.path / FINDINGS))

    def sample(self, prompt: str | Messages | Row, *, seed: int | None = None) -> str:
        """The trained model's answer, with the run's system prompt and sampling settings.

        `prompt` is text, messages, or a row for the run's template. Without a `seed`, every token
        is the likeliest one. With tools or an environment it is an episode's final answer.
        """
        return self._completions({"prompt": prompt}, seed)[0].text

    def sample_many(
        self, prompts: Iterable[str | Messages | Row], *, seed: int | None = None
    ) -> list[str]:
        """As `sample` for each prompt, in batches. With a `seed`, each draws its own numbers."""
        if isinstance(prompts, str | Mapping) or hasattr(prompts, "iterrows"):
            raise InputError(
                f"prompts: this is one {type(prompts).__name__}. Give a list of texts, "
                "conversations or rows, or use run.sample for one."
            )
        asked = {f"prompts[{number}]": prompt for number, prompt in enumerate(prompts)}
        return [each.text for each in self._completions(asked, seed)] if asked else []

    def episode(self, prompt: str | Messages | Row = "", *, seed: int | None = None) -> Messages:
        """As `sample`, but all the messages after the prompt: turns, calls and observations."""
        (completion,) = self._completions({"prompt": prompt}, seed)
        if completion.transcript:
            return completion.transcript.messages
        return [{"role": "assistant", "content": completion.text}]

    def __fspath__(self) -> str:
        """So that it can stand wherever its folder can, as in `model=run`."""
        return str(self.path)

    def evaluate(
        self, data: Any = None, *, checkpoint: str | int | None = None, **keys: Any
    ) -> dict[str, Any]:
        """As `umbel eval`: a line such as an evaluation writes to `metrics.jsonl`.

        `data` is held-out rows in place of the run's, in any form that `data.eval` takes.
        `checkpoint` is "best", "last" or a step. `keys` override the run's config.
        """
        from umbel.commands.evaluate import evaluate_target

        self._unload()
        printer = ConsolePrinter()
        target = self._target(checkpoint, self._base)
        settings = target.settings | {
            key: _with_objects(target.settings.get(key), given)
            for key, given in self._given.items()
            if key in target.settings
        }
        if data is not None:
            kept = {key: value for key, value in settings["data"].items() if key != "eval_share"}
            settings["data"] = kept | {"eval": data}
        return evaluate_target(replace(target, settings=settings), (), printer, keys).metrics

    def export(
        self,
        path: str | os.PathLike[str],
        merge: bool = False,
        *,
        checkpoint: str | int | None = None,
        dtype: str | None = None,
        overwrite: bool = False,
    ) -> Path:
        """As `umbel export`: write the model or adapter, its tokenizer and a card to `path`."""
        from umbel.commands.exporting.export import export, require_room

        if dtype not in (None, "float32", "bfloat16", "float16"):
            raise InputError(f'dtype: {dtype!r} is not "float32", "bfloat16" or "float16".')
        require_room(output := Path(path).expanduser(), overwrite)
        self._unload()
        converts = merge or dtype or checkpoint is not None  # which changes the model that it loads
        target = self._target(checkpoint, copy.deepcopy(self._base) if converts else None)
        export(target, output, merge, dtype, (), ConsolePrinter().say)
        return output

    def _completions(self, prompts: Mapping[str, Any], seed: int | None) -> list[Completion]:
        try:
            self._answer = self._answer or self._load()
            return self._answer(prompts, seed)
        finally:
            if self._base is not None:  # it is the user's, so it is handed back at once
                self._unload()

    def _load(self) -> "Answer":
        from umbel.commands.sample import answering  # reading metrics should not import torch

        target = self._target(None, self._base)
        config = target.for_answering(episodes=self._environment is None)
        if self._environment is not None:
            config = config.model_copy(update={"environment": self._environment})
        return self._loaded.enter_context(answering(target, config, warnings.warn))

    def _unload(self) -> None:
        self._loaded.close()
        self._answer = None

    def _target(self, checkpoint: str | int | None, base: Any) -> Target:
        which = None if checkpoint is None else str(checkpoint)
        target = open_target(str(self.path), which, None, warnings.warn)
        if base is None:
            return target
        keys = {"model": target.settings["model"] | {"path": base}, "dtype": "auto"}
        own_adapter = {"lora": None} if hasattr(base, "get_base_model") else {}
        return replace(target, settings=target.settings | keys | own_adapter)


def _with_objects(stored: Any, given: Any) -> Any:
    """A stored setting, with the objects of Python back in the places that only describe them."""
    if OBJECT_PREFIX not in str(stored):
        return stored
    if isinstance(stored, dict):
        parts = dict(given)
        return {key: _with_objects(value, parts.get(key)) for key, value in stored.items()}
    if isinstance(stored, list):
        return [_with_objects(*pair) for pair in zip(stored, given, strict=True)]
    return given


def finished_run(path: Path, config: Config) -> Run:
    run = object.__new__(Run)  # unchecked: another machine may not see the folder
    run._point_at(path)
    run._given = {key: value for key, value in config if key not in ("model", "lora")}
    if not isinstance(config.model.path, str) and config.trains_adapter:
        run._base = config.model.path
    first = next(iter(config.data.sources("train")), None)
    environment = config.environments.get(f"{first}.environment", config.environment)
    if environment and OBJECT_PREFIX in config_as_toml(environment):
        run._environment = environment
    return run
