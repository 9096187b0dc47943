"""Sample a few groups, train nothing, and decide whether the run is worth starting."""

import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from umbel.commands.checking.cost import Cost, estimate_cost
from umbel.commands.checking.episodes import episode_problems
from umbel.commands.checking.gold import GoldProbe, probe_gold
from umbel.commands.checking.images import image_cost
from umbel.commands.checking.probing import RewardProber
from umbel.commands.checking.problems import (
    Problem,
    example_problems,
    hacking_problems,
    memory_problems,
    signal_problems,
    termination_problems,
)
from umbel.commands.checking.reward_hacking import HackProbe, probe_hacks
from umbel.config import Config
from umbel.distributed.world import World
from umbel.groups import ScoredGroup
from umbel.model.memory import peak_bytes
from umbel.monitoring.diagnosis.termination import Termination
from umbel.monitoring.metrics import are_examples
from umbel.rewards.arguments import TrainerState
from umbel.runtime.components import Components
from umbel.runtime.inputs import TrainingInputs
from umbel.sampling.routing import sampling_rows
from umbel.store.runs_as_models import with_run_as_model

_FEWEST_GROUPS = 4


@dataclass(frozen=True)
class Check:
    model: str
    groups: Sequence[ScoredGroup]
    tricks: Sequence[HackProbe]
    golds: Sequence[GoldProbe]
    cost: Cost
    problems: Sequence[Problem]
    images: str = ""  # what they cost, if there are any

    def __repr__(self) -> str:
        return f"<Check: {self.verdict}>"

    @property
    def ready(self) -> bool:
        return not any(problem.fatal for problem in self.problems)

    @property
    def verdict(self) -> str:
        if not self.ready:
            return "Not ready to train."
        if self.problems:
            return "It can learn, but look at what follows first."
        if are_examples(self.groups):
            return "Ready to train."
        tried = ", and no cheap trick beats the model" if self.tricks else ""
        return f"Ready to train: there is a signal{tried}."


def check(config: Config, count: int | None, warn: Callable[[str], None]) -> Check:
    """`count` is the number of groups. By default a step's, but at least four."""
    inputs = TrainingInputs(with_run_as_model(config, warn), datetime.now().astimezone(), warn)
    config = inputs.resolved
    scorer, state = inputs.scorer, TrainerState(0, inputs.steps, 0.0)
    with (
        closing(inputs),
        tempfile.TemporaryDirectory() as folder,
        ExitStack() as stack,
    ):
        components = Components(config, inputs, World(warn), stack, Path(folder), "check")
        device = components.weights.device
        peaks, start = {"loading": peak_bytes(device)}, time.perf_counter()
        groups = _sample_groups(config, inputs, components, count, state)
        seconds = time.perf_counter() - start
        peaks["sampling"] = peak_bytes(device)
        cost = estimate_cost(config, inputs, components, groups, seconds)
        peaks["updating"] = peak_bytes(device)
        tricks: list[HackProbe] = []
        golds: list[GoldProbe] = []
        if config.supervised:
            problems = [*example_problems(groups)]
        elif config.offline:
            problems = [*signal_problems(config, groups, scorer, (), ())]
        else:
            indifferent: list[str] = []
            # A made-up answer has no environment, nor what a user's rollout tells the rewards.
            if not inputs.environments.classes and not inputs.environments.rollout:
                prober = RewardProber(scorer, state, inputs.tokenizer, config.sampling.max_tokens)
                tricks, indifferent = probe_hacks(groups, prober)
                golds = probe_gold(groups, prober)
            model = components.weights.network.model
            termination = Termination(config.sampling, model, inputs.tokenizer)
            problems = [
                *episode_problems(groups),
                *signal_problems(config, groups, scorer, golds, indifferent),
                *termination_problems(config, groups, termination),
                *hacking_problems(tricks, scorer),
            ]
        problems += memory_problems(config, cost, fullest=max(peaks, key=peaks.__getitem__))
        images = image_cost(groups, inputs.images.processor)
        return Check(components.model.summary, groups, tricks, golds, cost, problems, images)


def _sample_groups(
    config: Config,
    inputs: TrainingInputs,
    components: Components,
    count: int | None,
    state: TrainerState,
) -> list[ScoredGroup]:
    """Sample as many groups at a time as a step would, so that the timing carries over."""
    sampling = config.sampling
    if not components.online:
        return list(map(inputs.reader.group, inputs.prompts.take(count or 64)))
    rows = sampling_rows(config.memory, components.weights.device)
    at_once = min(sampling.prompts, max(1, rows // sampling.group_size))
    sources = len(config.data.sources("train")) if config.data.is_mixture else 1
    count = count or at_once * -(-_FEWEST_GROUPS * sources // at_once)
    groups: list[ScoredGroup] = []
    while missing := count - len(groups):
        groups += components.online.sample(min(at_once, missing), len(groups), state).groups
    return groups
