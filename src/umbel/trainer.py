"""The training loop.

A GRPO step samples a group of completions for each of some prompts, scores them, and moves the
policy toward the completions that scored above their group's mean. `_train` is that step.
"""

import time
from collections.abc import Sequence
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import Any

from umbel.config import load_config
from umbel.distributed.group import join_world
from umbel.errors import InputError, OutOfMemory, drop_frames
from umbel.model.memory import release_memory
from umbel.monitoring.console import ConsoleLogger
from umbel.monitoring.events import checked_listeners
from umbel.monitoring.listener import Listener
from umbel.monitoring.metrics import evaluation_record, step_record
from umbel.monitoring.trackers import log_in
from umbel.objective.batch import make_batch
from umbel.run import Run, finished_run
from umbel.runtime.components import Components
from umbel.runtime.inputs import TrainingInputs
from umbel.runtime.session import Session
from umbel.store.checkpoints import Checkpoint
from umbel.store.folder import RunFolder
from umbel.store.runs_as_models import with_run_as_model
from umbel.system.allocator import return_memory
from umbel.system.signals import terminable
from umbel.training.resuming import checkpoint_to_resume


def _loop(session: Session) -> None:
    _evaluate(session)
    while not session.is_last:
        _train(session)
        _evaluate(session)
        session.checkpoint_if_due()


def _train(session: Session) -> None:
    components, config, step = session.components, session.config, session.step + 1

    # 1. Rollout: the current policy samples a group for each prompt, and the rewards score it.
    start = time.perf_counter()
    session.events.on_activity("sampling")
    rollouts = components.source.rollout(session.trainer_state())

    # 2. Advantages: each score less its group's mean. That baseline replaces PPO's value model.
    # In a zero-variance group all advantages are 0, so the update can skip its completions.
    update_start = time.perf_counter()
    session.events.on_activity("updating")
    skips = components.weights.policy.plan.skip_zero_advantage
    advantage, max_tokens = session.inputs.advantage, config.sampling.max_tokens
    batch = make_batch(rollouts.groups, config.objective, max_tokens, skips, advantage, step)

    # 3. Update: raise each completion's log-probs in proportion to its advantage. The clipped
    # loss (objective/loss.py) is accumulated over micro-batches, and then the optimizer steps.
    # Under `sampling.lag`, vLLM samples the next step meanwhile.
    is_last = step == session.inputs.steps
    wait_for_next = dict if is_last else components.source.start_next(session.trainer_state(step))
    with session.atomic_step() as before_moving:
        metrics = components.updater.update(batch, step, before_moving)
        metrics["update_seconds"] = time.perf_counter() - update_start
        metrics |= components.text_loss.metrics(step)
        metrics |= wait_for_next()
        metrics["seconds"] = time.perf_counter() - start
        session.record(step_record(step, rollouts, batch, metrics, session.inputs.scorer))
    if failure := components.updater.failure or components.source.failure:
        raise failure


def _evaluate(session: Session) -> None:
    if (held_out := session.components.held_out) and session.is_evaluation_due:
        session.events.on_activity("evaluating")
        evaluated, measured = held_out.evaluate(session.trainer_state())
        session.record(evaluation_record(session.step, evaluated, measured))


class Trainer:
    """One run of `config`, a dict or a file's path. Making it checks all but the weights."""

    def __init__(
        self,
        config: Any,
        *,
        overwrite: bool = False,
        resume: bool = False,
        listeners: Sequence[Listener] = (),
    ) -> None:
        config = load_config(config)
        self._listeners, self._console = checked_listeners(listeners), ConsoleLogger()
        self._world = world = join_world(config, self._console.warn)
        self._console.console.quiet = not world.is_main
        self._config = config = with_run_as_model(config, self._console.say)
        self._inputs: TrainingInputs | None = None

        def read() -> None:
            self._inputs = TrainingInputs(config, self._folder.started, world.warn)

        with terminable(), world.attending():
            self._folder = world.on_main(lambda: RunFolder(config, overwrite, resume))
            world.together(read)
        assert self._inputs is not None
        self._config = self._inputs.resolved

    def train(self) -> Run:
        """Load the model, train it, and return the finished run."""
        inputs, self._inputs = self._inputs, None
        if inputs is None:
            raise InputError("This Trainer has already run. Make a new one.")
        try:
            self._run(inputs)
        except (KeyboardInterrupt, InputError, OutOfMemory) as error:
            drop_frames(error)  # a notebook keeps the traceback, which would keep the model
            raise
        finally:
            inputs.close()
            release_memory()
            return_memory()
        return finished_run(self._folder.path, self._config)

    def _run(self, inputs: TrainingInputs) -> None:
        config, folder, world = self._config, self._folder, self._world

        def claim() -> tuple[Path, Checkpoint | None]:
            stack.enter_context(folder.claimed())
            optimizer = config.optimizer.name
            return folder.path, checkpoint_to_resume(folder, inputs.steps, optimizer, world.warn)

        with terminable(), world.attending(), ExitStack() as stack:
            folder.path, checkpoint = world.on_main(claim)
            self._console.show_first_prompt(inputs.first_prompt)
            world.on_main(lambda: log_in(config.logging.report_to, world.warn))
            # The user's code may have changed directory since.
            with chdir(folder.started_in if world.is_main else Path.cwd()):
                components = Components(
                    config, inputs, world, stack, folder.path, folder.id, checkpoint
                )
            session = Session(config, inputs, components, folder, self._console, self._listeners)
            with session.running(checkpoint):
                _loop(session)
