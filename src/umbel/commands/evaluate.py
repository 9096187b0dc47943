"""Evaluate stored weights, outside any run."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from umbel.config import Config
from umbel.distributed.replicas import Replicas
from umbel.distributed.world import World
from umbel.errors import InputError
from umbel.evaluation.fingerprints import environment_fingerprints, fingerprints
from umbel.monitoring.metrics import evaluation_record, group_line
from umbel.rewards.arguments import TrainerState
from umbel.rollouts.distributed import DistributedEngine
from umbel.runtime.components import held_out_for
from umbel.runtime.inputs import Inputs
from umbel.runtime.loaded import loaded
from umbel.store.baselines import comparable
from umbel.store.folder import METRICS, plain
from umbel.store.logs import Line, read_lines
from umbel.store.targets import Target
from umbel.system.terminal import ConsolePrinter


class Evaluated(NamedTuple):
    metrics: Line  # as in `metrics.jsonl`
    groups: list[Line]  # as in `completions.jsonl`


def evaluate_target(
    target: Target, overrides: Sequence[str], notes: ConsolePrinter, keys: Line | None = None
) -> Evaluated:
    """With the target's own config, but for `overrides` and `keys`."""
    if not any(each.startswith("data.eval") for each in overrides):
        target = target.with_logged_held_out(notes.say)
    found = evaluate_stored(target, target.for_scoring(overrides, True, keys), notes)
    logged = comparable(read_lines(target.run / METRICS)) if target.run else []
    fingerprint = found.metrics["eval/fingerprint"]
    if logged and logged[-1].get("eval/fingerprint") not in (None, fingerprint):
        notes.warn(
            "The rewards, the prompts or the sampling differ from those of the run's last "
            "evaluation, so these scores do not compare with that one's."
        )
    return found


def evaluate_stored(target: Target, config: Config, notes: ConsolePrinter) -> Evaluated:
    if not config.data.has_held_out:
        raise InputError("data.eval: nothing is held out. Name the rows with --data FILE.")
    state = state_of(target, config)
    with ExitStack() as stack:
        inputs = Inputs(config, target.started, notes.warn, held_out_only=True)
        stack.enter_context(closing(inputs))
        if not inputs.held_out:
            raise InputError("data.eval: none of its sources could be read. Name a local file.")
        model = stack.enter_context(
            loaded(
                config,
                inputs.tokenizer,
                inputs.adapter,
                notes.warn,
                target.checkpoint,
                images=inputs.images,
            )
        )
        notes.say(model.summary, "dim")
        weights = Replicas(World(notes.warn), model.network, model.policy)
        rollout = inputs.rollout(DistributedEngine(model.engine, weights), weights)
        held_out = held_out_for(config, inputs, rollout, weights)
        held_out.begin(
            fingerprints(config, inputs.scorer, inputs.held_out)
            | environment_fingerprints(config, inputs.environments, inputs.held_out)
        )
        evaluated, measured = held_out.evaluate(state)
    measured.pop("change_since", None)  # outside a run there is no baseline
    step = state.global_step
    groups = [{"step": step, "split": "eval"} | group_line(group) for group in evaluated.groups]
    return Evaluated(plain(evaluation_record(step, evaluated, measured).metrics), plain(groups))


def state_of(target: Target, config: Config) -> TrainerState:
    """The `trainer_state` that rewards get: the step at which these weights were saved."""
    return TrainerState(target.step, config.steps or 1, 0.0)
