"""A finished run, as Python sees it."""

import os
import tomllib
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from umbel.errors import InputError
from umbel.folder import COMPLETIONS, CONFIG, FINAL, METRICS, read_about, read_lines
from umbel.groups import Messages, Row


class Run:
    """The run stored in the folder `path`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._about = read_about(self.path)
        self._answer: Callable[..., str] | None = None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`: one per step and one per evaluation."""
        return list(read_lines(self.path / METRICS))

    @property
    def completions(self) -> list[dict[str, Any]]:
        """The lines of `completions.jsonl`: one per group."""
        return list(read_lines(self.path / COMPLETIONS))

    def sample(self, prompt: str | Messages | Row, *, seed: int | None = None) -> str:
        """The trained model's answer, with the run's system prompt and sampling settings.

        `prompt` is text, messages, or a row for the run's template. Without a `seed`, every token
        is the likeliest one.
        """
        if self._answer is None:
            from umbel.answering import Answerer  # reading metrics should not import torch

            if not (self.path / FINAL).is_dir():
                raise InputError(f"{self.path}: the run has saved no model yet. Let it finish.")
            stored = tomllib.loads((self.path / CONFIG).read_text(encoding="utf-8"))
            started = datetime.fromisoformat(self._about["started"])
            self._answer = Answerer(self.path / FINAL, stored, started).answer
        return self._answer(prompt, seed)
