"""Sample and score the next step's groups during this step's update.

Step n + 1 is always sampled from the weights that step n begins with, and step n ends only when
that is done. So nothing depends on timing, and a checkpoint can hold the groups that wait.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from umbel.config.schema import SamplingConfig
from umbel.distributed.world import World
from umbel.groups import RolloutBatch
from umbel.rewards.arguments import TrainerState
from umbel.rollouts.recording import Recorder, Recording, Replay
from umbel.rollouts.rollout import Rollout
from umbel.rollouts.source import OnlineSource, RolloutSource
from umbel.sampling.engine import Request, SharedEngine
from umbel.sampling.vllm.engine import VllmEngine
from umbel.system.threads import in_background


class LaggedSource(RolloutSource):
    """Rank 0 samples ahead by itself, on a thread. The others replay what it found."""

    def __init__(
        self,
        online: OnlineSource,
        engine: VllmEngine,
        rollout_on: Callable[[SharedEngine], Rollout],
        world: World,
    ) -> None:
        """`rollout_on` makes a rollout that calls on no other process."""
        self.online, self._engine, self._rollout_on, self._world = online, engine, rollout_on, world
        self._fingerprints: Mapping[str, int] = {}
        self._recording: Recording = []  # of the next step
        self._batch: RolloutBatch | None = None  # the same, if this process made it
        self._position: dict[str, Any] | None = None  # before that one

    def begin(self, fingerprints: Mapping[str, int]) -> None:
        self._fingerprints = fingerprints

    def rollout(self, state: TrainerState) -> RolloutBatch:
        now = _Versioned(self.online.own_rollout, state.global_step)
        batch = self._batch or self.online.rollout_by(Replay(self._recording, now), state)
        self._recording, self._batch, self._position = [], None, None
        lag = state.global_step - min(each.weights_step or 0 for each in batch.groups)
        return replace(batch, metrics=batch.metrics | {"lag": lag})

    def start_next(self, state: TrainerState) -> Callable[[], dict[str, float]]:
        sampler, world = self._engine.synced(), self._world
        self._position = self.online.state_dict()
        recorder = Recorder(_Versioned(self._rollout_on(sampler), state.global_step - 1))
        ahead = in_background(
            lambda: self.online.rollout_by(recorder, state) if world.is_main else None
        )

        def result() -> Recording:
            self._batch = ahead.result()
            return recorder.recording

        def wait() -> dict[str, float]:
            start = time.perf_counter()
            try:
                self._recording = world.on_main(result)
            except Exception as error:  # the weights have moved, so the step must end first
                self.failure = error
            return {"waiting_seconds": time.perf_counter() - start}

        return wait

    def state_dict(self) -> dict[str, Any]:
        ahead = {"recording": self._recording, "fingerprints": self._fingerprints}
        return (self._position or self.online.state_dict()) | {"ahead": ahead}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Groups that were sampled or scored under another config are sampled again."""
        self.online.load_state_dict(state)
        if (ahead := state.get("ahead")) and ahead["fingerprints"] == self._fingerprints:
            self._recording = ahead["recording"]


class _Versioned:
    def __init__(self, rollout: Rollout, weights_step: int) -> None:
        self._rollout, self._step = rollout, weights_step

    def run(
        self, requests: Sequence[Request], settings: SamplingConfig, state: TrainerState
    ) -> RolloutBatch:
        batch = self._rollout.run(requests, settings, state)
        return replace(
            batch, groups=tuple(replace(g, weights_step=self._step) for g in batch.groups)
        )
