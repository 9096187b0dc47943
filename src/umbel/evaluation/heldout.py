"""Sample and score the held-out prompts."""

import time
from collections.abc import Sequence

from umbel.config import Config
from umbel.groups import Prompt, Round
from umbel.randomness import Stream
from umbel.rewards.arguments import TrainerState
from umbel.rewards.scoring import Scorer
from umbel.sampling.engine import Engine, Request


class HeldOut:
    def __init__(
        self, prompts: Sequence[Prompt], engine: Engine, scorer: Scorer, config: Config
    ) -> None:
        # No step in the key: every evaluation uses the same random numbers, so what differs
        # between two of them is the model.
        self._requests = [
            Request(prompt, config.evaluation.samples, (config.seed, Stream.EVALUATION, number))
            for number, prompt in enumerate(prompts)
        ]
        self._engine, self._scorer, self._config = engine, scorer, config

    def is_due(self, state: TrainerState) -> bool:
        every, step = self._config.evaluation.every, state.global_step
        return step in (0, state.max_steps) or (every > 0 and step % every == 0)

    def evaluate(self, state: TrainerState) -> Round:
        start = time.perf_counter()
        groups = self._engine.sample(self._requests, self._config.sampling)
        scored = self._scorer.score(groups, state)
        return Round(scored.groups, scored.metrics | {"seconds": time.perf_counter() - start})
