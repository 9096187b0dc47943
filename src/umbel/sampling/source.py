"""Where the loop gets its scored groups."""

import time
from typing import Any, Protocol

from umbel.config import Config
from umbel.data.prompts import Prompts
from umbel.groups import Round
from umbel.randomness import Stream
from umbel.rewards.arguments import TrainerState
from umbel.rewards.scoring import Scorer
from umbel.sampling.engine import Engine, Request


class Source(Protocol):
    def draw(self, state: TrainerState) -> Round:
        """The groups for the step after `state.global_step`."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class OnlineSource:
    """Samples from the model as it is now, and asks the rewards."""

    def __init__(self, prompts: Prompts, engine: Engine, scorer: Scorer, config: Config) -> None:
        self._prompts, self._engine, self._scorer, self._config = prompts, engine, scorer, config

    def draw(self, state: TrainerState) -> Round:
        sampling, skipped = self._config.sampling, self._prompts.skipped
        key = self._config.seed, Stream.TRAINING, state.global_step + 1
        requests = [
            Request(prompt, sampling.group_size, (*key, number))
            for number, prompt in enumerate(self._prompts.take(sampling.prompts))
        ]
        start = time.perf_counter()
        groups = self._engine.sample(requests, sampling)
        sampled = time.perf_counter()
        scored = self._scorer.score(groups, state)
        metrics = {
            "skipped_rows": self._prompts.skipped - skipped,
            "sampling_seconds": sampled - start,
            "reward_seconds": time.perf_counter() - sampled,
        }
        return Round(scored.groups, scored.metrics | metrics)

    def state_dict(self) -> dict[str, Any]:
        return self._prompts.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._prompts.load_state_dict(state)
