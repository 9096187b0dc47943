"""Load the model and put together the parts that the loop drives."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

import umbel
from umbel.config import Config
from umbel.evaluation.heldout import HeldOut
from umbel.folder import FINAL, RunFolder
from umbel.inputs import Inputs
from umbel.model.forwards import evaluating
from umbel.model.hardware import dtype_name, has_native_bfloat16
from umbel.model.loading import load_model
from umbel.model.policy import Policy
from umbel.monitoring.console import Display
from umbel.monitoring.files import Files
from umbel.monitoring.listener import Listener, Record
from umbel.monitoring.signal_watch import SignalWatch
from umbel.paths import choose_path
from umbel.rewards.arguments import TrainerState
from umbel.sampling.source import OnlineSource, Source
from umbel.terminal import counted
from umbel.training.allocator import memory_kept
from umbel.training.optimizer import Optimizer
from umbel.training.saving import save_model
from umbel.training.signals import terminable, uninterrupted
from umbel.training.update import Updater


class Session:
    def __init__(self, config: Config, inputs: Inputs, folder: RunFolder, display: Display) -> None:
        self.steps = inputs.steps
        self._config, self._inputs, self._folder, self._display = config, inputs, folder, display
        self._listeners: list[Listener] = [
            Files(folder, config.logging.groups),
            display,
            SignalWatch(self.steps, display.warn),
        ]
        self._model = load_model(config.model, config.device, config.dtype)
        self._optimizer = Optimizer(self._model, config.optimizer, self.steps)
        policy = Policy(self._model, config.sampling.temperature)
        with evaluating(self._model):
            self._path = choose_path(
                policy, inputs.tokenizer, config.sampling, config.memory, config.model.fast_path
            )
        engine = self._path.engine
        self.source: Source = OnlineSource(inputs.prompts, engine, inputs.scorer, config)
        self.updater = Updater(
            policy, self._optimizer, config.objective, config.memory, display.warn
        )
        self.held_out = (
            HeldOut(inputs.held_out, engine, inputs.scorer, config) if inputs.held_out else None
        )

    def state(self, steps_done: int) -> TrainerState:
        epoch = steps_done * self._config.sampling.prompts / self._inputs.rows
        return TrainerState(steps_done, self.steps, epoch)

    def announce(self, activity: str) -> None:
        for listener in self._listeners:
            listener.on_activity(activity)

    def record(self, record: Record) -> None:
        for listener in self._listeners:
            listener.on_record(record)

    @contextmanager
    def running(self) -> Iterator[None]:
        """However the loop ends, what it has learned is saved and the model is handed back."""
        about = {"umbel": umbel.__version__, "path": self._path.summary, "status": "running"}
        with ExitStack() as stack:
            stack.enter_context(self._folder.claimed(self._resolved_config(), about))
            stack.enter_context(evaluating(self._model))
            stack.enter_context(terminable())
            if self._model.device.type == "cpu":
                stack.enter_context(memory_kept())
            stack.callback(self._inputs.scorer.close)
            self._introduce()
            try:
                with self._display.showing(self.steps):
                    yield
            except BaseException:
                if self._optimizer.updates:
                    self._save("stopped")
                raise
            self._save("finished")

    def _introduce(self) -> None:
        model, sampling = self._model, self._config.sampling
        self._display.say(
            f"{model.name_or_path or type(model).__name__}: {model.num_parameters() / 1e6:,.0f}M "
            f"parameters in {dtype_name(model.dtype)} on {model.device}\n{self._path.summary}\n"
            f"{counted(self.steps, 'step')} of {counted(sampling.prompts, 'prompt')} x "
            f"{sampling.group_size} completions from {counted(self._inputs.rows, 'row')}, "
            f"into {self._folder.path}"
        )
        on_cpu = model.device.type == "cpu"
        if on_cpu and model.dtype == torch.bfloat16 and not has_native_bfloat16(model.device):
            self._display.warn("This CPU emulates bfloat16. Loading in float32 is much faster.")

    def _resolved_config(self) -> Config:
        resolved = {"steps": self.steps, "epochs": None}
        hardware = {"device": str(self._model.device), "dtype": dtype_name(self._model.dtype)}
        return self._config.model_copy(update=resolved | hardware)

    def _save(self, status: str) -> None:
        final, updates = self._folder.path / FINAL, self._optimizer.updates
        with uninterrupted():
            self._folder.describe(status="saving", updates=updates)
            save_model(self._model, self._inputs.tokenizer, self._optimizer.masters, final)
            self._folder.describe(status=status)
        self._display.say(
            f"Run {status} after {counted(updates, 'update')}. The model is in {final}"
        )
