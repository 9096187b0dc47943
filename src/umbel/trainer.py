"""The training loop."""

import os
import time
from datetime import datetime
from typing import Any

from umbel.config import load_config
from umbel.errors import InputError
from umbel.folder import RunFolder
from umbel.inputs import Inputs
from umbel.monitoring.console import Display
from umbel.monitoring.metrics import evaluation_record, step_record
from umbel.objective.batch import make_batch
from umbel.run import Run
from umbel.session import Session


class Trainer:
    """One run of `config`, a dict or a file's path. Making it checks all but the weights."""

    def __init__(self, config: Any, *, overwrite: bool = False) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError(
                "WORLD_SIZE is above 1, but umbel trains in one process. Use no launcher."
            )
        started = datetime.now().astimezone()
        self._config = load_config(config)
        self._display = Display(self._config)
        self._folder = RunFolder(self._config, overwrite, started)
        self._inputs: Inputs | None = Inputs(self._config, started, self._display.warn)

    def train(self) -> Run:
        """Load the model, train it, and return the finished run."""
        inputs, self._inputs = self._inputs, None
        if inputs is None:
            raise InputError("This Trainer has already run. Make a new one.")
        session = Session(self._config, inputs, self._folder, self._display)
        with session.running():
            _evaluate(session, 0)
            for step in range(1, session.steps + 1):
                _train(session, step)
                _evaluate(session, step)
        return Run(self._folder.path)


def _train(session: Session, step: int) -> None:
    start = time.perf_counter()
    session.announce("sampling")
    drawn = session.source.draw(session.state(step - 1))

    update_start = time.perf_counter()
    session.announce("updating")
    batch = make_batch(drawn.groups)
    update_metrics = session.updater.update(batch)

    end = time.perf_counter()
    times = {"update_seconds": end - update_start, "seconds": end - start}
    session.record(step_record(step, batch, update_metrics | drawn.metrics | times))


def _evaluate(session: Session, step: int) -> None:
    state = session.state(step)
    if session.held_out and session.held_out.is_due(state):
        session.announce("evaluating")
        session.record(evaluation_record(step, session.held_out.evaluate(state)))
