"""The bookkeeping of a run: its step, logs, checkpoints, resuming, and saving however it ends.

Every rank has a session. Only rank 0's writes to the run's folder and calls listeners.
"""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from umbel._version import __version__
from umbel.config import Config
from umbel.errors import InputError, OutOfMemory
from umbel.evaluation.best_metric import BestMetricTracker
from umbel.evaluation.fingerprints import (
    environment_fingerprints,
    fingerprints,
    reads_the_step,
    training_fingerprints,
)
from umbel.model.hardware import dtype_name
from umbel.model.saving import Stored, save_network
from umbel.monitoring.console import ConsoleLogger
from umbel.monitoring.diagnosis import Diagnosis
from umbel.monitoring.diagnosis.termination import Termination
from umbel.monitoring.events import EventDispatcher
from umbel.monitoring.listener import Control, Listener, Record
from umbel.rewards.arguments import TrainerState
from umbel.runtime.components import Components
from umbel.runtime.inputs import TrainingInputs
from umbel.store.baselines import (
    Baseline,
    comparable,
    new_baseline_notice,
    stages_of,
    with_stage,
)
from umbel.store.checkpoints import Checkpoint, Checkpoints
from umbel.store.folder import FINAL, METRICS, UNSOLVED, RunFolder, read_about
from umbel.store.logs import read_lines
from umbel.system.atomic import WriteError, whole_folder
from umbel.system.signals import uninterrupted
from umbel.system.terminal import counted
from umbel.training import resuming
from umbel.training.checkpoint_manager import CheckpointManager


class Session:
    def __init__(
        self,
        config: Config,
        inputs: TrainingInputs,
        components: Components,
        folder: RunFolder,
        console: ConsoleLogger,
        listeners: Sequence[Listener],
    ) -> None:
        weights = components.weights
        self._world = world = weights.world
        device = weights.device.type if world.size > 1 else str(weights.device)
        self.config = config.model_copy(
            update={"device": device, "dtype": dtype_name(weights.dtype)}
        )
        self.inputs, self.components = inputs, components
        self._folder, self._console = folder, console
        self.step, self._evaluated = 0, False
        self._asked_to_stop = self._asked_to_evaluate = self._wants_baseline = False
        self._merit: float | None = None  # this step's evaluation metric; higher is better
        self._baseline: Baseline | None = None  # which evaluations that one compares with
        self._best_metric = BestMetricTracker(config)
        self._checkpoint_manager = CheckpointManager(
            self.config,
            folder,
            weights,
            components.optimizer,
            components.updater.reference,
            components.shares_folder,
        )
        data = resuming.data_fingerprint(inputs.rows["train"])
        self._input_fingerprints = {"data": data, "model": components.fingerprint}
        self._score_fingerprints = world.on_main(
            lambda: (
                fingerprints(config, inputs.scorer, inputs.held_out)
                | environment_fingerprints(config, inputs.environments, inputs.held_out)
                | training_fingerprints(config, data, inputs.tokenizer)
            )
        )
        components.source.begin(self._score_fingerprints)
        if components.held_out:
            components.held_out.begin(self._score_fingerprints)
        # What a checkpoint would say. `None` while the weights are between two steps.
        self._state: dict[str, Any] | None = None
        about = {"umbel": __version__, "path": components.model.path, "processes": world.size}
        about["reads_the_step"] = reads_the_step(inputs.scorer)
        stages = with_stage([], 1, self._score_fingerprints)
        folder.begin(self.config, about | {"status": "running", "stages": stages})
        termination = Termination(config.sampling, weights.network.model, inputs.tokenizer)
        diagnosis = Diagnosis(self.config, inputs.scorer, termination)
        self._has_listeners = world.on_main(lambda: bool(listeners))
        self.events = EventDispatcher(self.config, diagnosis, folder, console, listeners, world)
        model = weights.network.adapted or weights.network.model
        self._control = Control(folder.path, inputs.steps, inputs.epoch_rows, model)

    @property
    def is_last(self) -> bool:
        return self.step >= self.inputs.steps or self._asked_to_stop or self._best_metric.exhausted

    @property
    def is_evaluation_due(self) -> bool:
        if self._wants_baseline:  # the scoring has changed since this step was last evaluated
            return True
        held_out = self.components.held_out
        is_scheduled = held_out is not None and held_out.is_due(self.step)
        return not self._evaluated and (is_scheduled or self.is_last or self._asked_to_evaluate)

    def trainer_state(self, step: int | None = None) -> TrainerState:
        """After that step, or by default now."""
        step = self.step if step is None else step
        epoch = step * self.config.sampling.prompts / self.inputs.epoch_rows
        return TrainerState(step, self.inputs.steps, epoch)

    @contextmanager
    def atomic_step(self) -> Iterator[Callable[[], None]]:
        """Yields a function to call just before the weights change. From then on Ctrl-C and SIGTERM
        wait for the end of the step, since only a whole step can be resumed."""
        snapshot, optimizer = self._state, self.components.optimizer
        with ExitStack() as stack:

            def before_moving() -> None:
                if self._state is not None:
                    stack.enter_context(self._world.whole_step())
                    self._state = None

            updates = optimizer.updates
            try:
                yield before_moving
            except OutOfMemory:
                if optimizer.updates == updates and not optimizer.is_torn:  # nothing has moved
                    self._state = self._state or snapshot
                raise

    def record(self, record: Record) -> None:
        """Log a finished step or evaluation, and tell the listeners."""
        evaluated, world, held_out = record.split == "eval", self._world, self.components.held_out
        if evaluated:
            self._best_metric.require_metric(record.metrics)
        else:
            self.inputs.overlap.check_prompts(group.prompt for group in record.groups)
        with uninterrupted():
            findings = world.on_main(lambda: self.events.write(record))
            self.step, self._evaluated, self._merit = record.step, evaluated, None
            self._baseline = held_out.baseline(self.step) if held_out else None
            if evaluated:
                self._best_metric.observe(record.metrics)
                self._merit = self._best_metric.merit(record.metrics)
            self._snapshot_state()
            if self._wants_baseline:  # store the new evaluation with the resumed checkpoint
                self._wants_baseline = False
                self._checkpoint_manager.save(self._state or {})

        def notify() -> tuple[bool, bool]:
            self.events.on_record(record, findings)
            return self._control.stopping, self._control.take_evaluation_request()

        self._expose_weights()
        self._asked_to_stop, self._asked_to_evaluate = world.on_main(notify)

    def checkpoint_if_due(self) -> None:
        state, control = self._state or {}, self._control
        if self._world.on_main(
            lambda: control.take_save_request() or self._checkpoint_manager.is_due(state)
        ):
            self._checkpoint()

    @contextmanager
    def running(self, checkpoint: Checkpoint | None) -> Iterator[None]:
        """However the loop ends, what it has learned is saved."""
        self._print_summary()
        by_rank = self._world.together(lambda: self._input_fingerprints)
        if any(each != self._input_fingerprints for each in by_rank):
            raise InputError(
                "The processes have different data or models. Give all the same files."
            )
        self.components.text_loss.begin()  # before a checkpoint's weights are loaded
        if checkpoint:
            self._resume(checkpoint)
        self._snapshot_state()
        self._control.first_step = self.step + 1
        self._expose_weights()
        with self.events.listening(self._control):
            try:
                yield
                self._save("finished")
            except BaseException as error:
                self._world.note_failure(error)
                self._stop(error)
                raise

    def _expose_weights(self) -> None:
        """Listeners may read `control.model`, so it must hold the current weights."""
        if self._has_listeners:
            self.components.weights.for_listeners()

    def _snapshot_state(self) -> None:
        self._state = self.components.state_dict() | {
            "step": self.step,
            "evaluated": self._evaluated,
            "metric": self._best_metric.metric,
            "merit": self._merit,
            "baseline": self._baseline,
            "started": self._folder.started.isoformat(),
            "fingerprints": self._input_fingerprints,
        }

    def _print_summary(self) -> None:
        weights, sampling, size = self.components.weights, self.config.sampling, self._world.size
        rows = self.inputs.rows["train"]
        source = "a stream" if rows.is_stream else counted(len(rows), "row")
        step = f"{counted(sampling.prompts, 'prompt')} x {sampling.group_size} completions"
        if not self.config.trains_on_samples:
            step = counted(
                sampling.prompts, "example" if self.config.supervised else "scored group"
            )
        how = f"{size} processes, {'FSDP2' if weights.sharded else 'data parallel'}\n" * (size > 1)
        how += f"sampling is by {sampling.engine}\n" * self.config.uses_vllm
        self._console.say(
            f"{self.components.model.summary}\n{how}{counted(self.inputs.steps, 'step')} of "
            f"{step} from {source}, into {self._folder.path}"
        )
        if size > sampling.prompts // self.config.objective.updates:
            self._world.warn("Some processes get no group to train on. Raise sampling.prompts.")

    def _resume(self, checkpoint: Checkpoint) -> None:
        console, state, world = self._console, checkpoint.state, self._world
        console.say(f"Resuming after step {checkpoint.step}, from {checkpoint.path}")
        if changes := world.on_main(lambda: resuming.changed_keys(checkpoint, self.config)):
            console.say("\n  ".join(["The config has changed:", *changes]), "yellow")
        resuming.require_same_inputs(checkpoint, self._input_fingerprints, world.warn)
        self._checkpoint_manager.restore(checkpoint)
        self.components.load_state_dict(state)
        if not isinstance(self.config.model.path, str):  # it may have been trained in place
            self.components.text_loss.first = state["text_loss"]
        self.step, self._evaluated = checkpoint.step, state["evaluated"]
        self._merit = state["merit"] if state["metric"] == self._best_metric.metric else None
        self._baseline = state.get("baseline")
        self._best_metric, self._wants_baseline = world.on_main(
            lambda: self._resume_logs(checkpoint, has_changed=bool(changes))
        )

    def _resume_logs(
        self, checkpoint: Checkpoint, has_changed: bool
    ) -> tuple[BestMetricTracker, bool]:
        """Cut the logs back to the checkpoint, and restore what is derived from them. Returns the
        best-metric tracker, and whether a change of scoring calls for a new baseline evaluation."""
        folder, held_out, step = self._folder, self.components.held_out, self.step
        stages = with_stage(stages_of(read_about(folder.path)), step + 1, self._score_fingerprints)
        folder.about["stages"] = stages
        for name in folder.resume_from(step, self._evaluated):
            self._world.warn(
                f"The last line of {name} was torn by an interrupted write, and is gone."
            )
        lines = list(read_lines(folder.path / METRICS))
        self.events.restore(lines, stages[-1]["step"])
        before = BestMetricTracker(self.config, comparable(lines, checkpoint.baseline))
        # A run that stopped early stays stopped if it has no fingerprints and the same config.
        stays_stopped = before.exhausted and self._baseline is None and not has_changed
        if step >= self.inputs.steps or stays_stopped:
            return before, False
        if stages[-1]["step"] > step:
            self._world.warn(new_baseline_notice(stages))
        if not held_out:
            return self._best_metric, False
        baseline = held_out.baseline(step)
        tracker = BestMetricTracker(self.config, comparable(lines, baseline))
        return tracker, baseline != checkpoint.baseline

    def _checkpoint(self) -> None:
        self.events.on_activity("saving")
        if curriculum := self.inputs.curriculum:
            self._world.on_main(lambda: self._folder.replace(UNSOLVED, curriculum.never_solved()))
        if self._state and (path := self._checkpoint_manager.save(self._state)):
            self._world.on_main(lambda: self.events.on_checkpoint(self.step, path))

    def _save(self, status: str) -> None:
        folder, optimizer = self._folder, self.components.optimizer
        weights = self.components.weights
        step = self.step  # of the weights that are saved

        def write(stored: Stored) -> None:
            folder.describe(
                status="saving", steps=self.step, final_step=step, updates=optimizer.updates
            )
            with whole_folder(folder.path / FINAL) as partial:
                save_network(weights.network, self.inputs.tokenizer, stored, partial)
            folder.describe(status=status)

        with uninterrupted():
            self._checkpoint()
            if status == "finished" and self.config.checkpoint.final == "best":
                step = self._checkpoint_manager.restore_best() or step
                self._expose_weights()
            weights.read_on_main(write, optimizer.value)
        if self._best_metric.exhausted and self.step < self.inputs.steps:
            since = counted(self.config.evaluation.patience or 0, "evaluation")
            self._console.say(
                f"Stopping early: {self._best_metric.metric} did not improve in {since}."
            )
        earlier = f", as it was at step {step}" if step != self.step else ""
        self._console.say(
            f"Run {status} after {counted(optimizer.updates, 'update')}. The "
            f"{'adapter' if weights.network.adapted else 'model'} is in {folder.path / FINAL}"
            + earlier
        )

    def _stop(self, error: BaseException) -> None:
        """Save what can be saved. A failure to do so does not hide `error`."""
        folder, world = self._folder, self._world
        if not world.on_main(lambda: folder.is_open and folder.about["status"] != "finished"):
            return
        can_gather = world.in_step or not self.components.weights.sharded
        has_trained = self.components.optimizer.updates > 0
        try:
            if has_trained and can_gather and not isinstance(error, WriteError):
                self._save("stopped")
        except WriteError as failure:
            world.warn(str(failure))
        if world.is_main and folder.about["status"] != "stopped":
            with suppress(WriteError):
                folder.describe(status="failed")
        if kept := Checkpoints(folder.path).paths():
            named = f" and output={shlex.quote(str(folder.path))}" * (self.config.output is None)
            self._console.say(
                f"To go on from {kept[-1]}, run the same command with --resume{named}, and "
                "without any --overwrite."
            )
