"""Where the loop gets its scored groups."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from umbel.config import Config
from umbel.data.curriculum import Curriculum
from umbel.data.prompts import PromptSupply
from umbel.data.scored import Reader
from umbel.groups import RolloutBatch, ScoredGroup
from umbel.objective.advantages import has_zero_variance
from umbel.rewards.arguments import TrainerState
from umbel.rewards.scoring import Scorer
from umbel.rollouts.distributed import merge_metrics
from umbel.rollouts.rollout import Rollout
from umbel.sampling.engine import Request
from umbel.system.randomness import Stream


class RolloutSource(ABC):
    """Gives the loop a rollout batch for each step. Its state is its position in the data."""

    _prompts: PromptSupply
    failure: Exception | None = None  # that must end the run once its step is recorded

    def begin(self, fingerprints: Mapping[str, int]) -> None:  # noqa: B027
        """Those of all that decides its scores."""

    def start_next(self, state: TrainerState) -> Callable[[], dict[str, float]]:
        """Before an update, with the state after it. Returns what to call after the update, for
        its metrics."""
        return dict

    @abstractmethod
    def rollout(self, state: TrainerState) -> RolloutBatch:
        """The scored groups for the step after `state.global_step`."""

    def state_dict(self) -> dict[str, Any]:
        return self._prompts.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._prompts.load_state_dict(state)


class OnlineSource(RolloutSource):
    """Samples from the current policy, and scores the completions with the rewards."""

    def __init__(
        self,
        prompts: PromptSupply,
        rollout: Rollout,
        scorer: Scorer,
        config: Config,
        curriculum: Curriculum | None = None,
    ) -> None:
        self._prompts, self.own_rollout, self._scorer, self._config = (
            prompts,
            rollout,
            scorer,
            config,
        )
        self._curriculum = curriculum

    def state_dict(self) -> dict[str, Any]:
        more = {"curriculum": self._curriculum.state_dict()} if self._curriculum else {}
        return super().state_dict() | more

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self._curriculum:
            self._curriculum.load_state_dict(state.get("curriculum"))

    def rollout(self, state: TrainerState) -> RolloutBatch:
        return self.rollout_by(self.own_rollout, state)

    def rollout_by(self, rollout: Rollout, state: TrainerState) -> RolloutBatch:
        groups: list[ScoredGroup] = []
        logged = []
        while count := self._prompts_needed(groups):
            sampled = self.sample(count, len(groups), state, rollout)
            groups += sampled.groups
            logged.append(sampled.metrics)
        metrics = merge_metrics(logged)
        if not self._config.sampling.replace_flat:
            return RolloutBatch(tuple(groups), metrics)
        # Zero-variance groups fill what is still missing, so that a step always has the same size.
        groups.sort(key=lambda group: has_zero_variance(group.scores))
        size = self._config.sampling.prompts
        metrics["replaced_groups"] = len(groups) - size
        return RolloutBatch(self._scorer.combine(groups[:size]), metrics, tuple(groups[size:]))

    def _prompts_needed(self, groups: list[ScoredGroup]) -> int:
        """How many to sample next. With dynamic sampling (DAPO), a step goes on sampling until it
        has enough groups whose scores differ."""
        sampling = self._config.sampling
        if not groups or not sampling.replace_flat:
            return sampling.prompts - len(groups)
        useful = sum(not has_zero_variance(group.scores) for group in groups)
        # Enough to fill the step at the rate seen so far: another round costs more than spare rows.
        likely = math.ceil((sampling.prompts - useful) * len(groups) / max(useful, 1))
        return max(0, min(likely, sampling.prompts, sampling.most_prompts - len(groups)))

    def sample(
        self, count: int, first_number: int, state: TrainerState, rollout: Rollout | None = None
    ) -> RolloutBatch:
        """The next `count` prompts' groups, which the step numbers from `first_number`."""
        sampling, skipped = self._config.sampling, self._prompts.skipped
        key = self._config.seed, Stream.TRAINING, state.global_step + 1
        requests = [
            Request(prompt, sampling.group_size, (*key, number), trains=True)
            for number, prompt in enumerate(self._prompts.take(count), first_number)
        ]
        scored = (rollout or self.own_rollout).run(requests, sampling, state)
        metrics = {"skipped_rows": self._prompts.skipped - skipped}
        if self._curriculum:
            metrics["curriculum_skipped"] = self._curriculum.take_count()
            for request, group in zip(requests, scored.groups, strict=True):
                if any(score is not None for score in group.scores):  # or a reward failed
                    found = has_zero_variance(group.scores), any(self._scorer.passes(group))
                    self._curriculum.observe(request.prompt.index, group, *found)
        return RolloutBatch(scored.groups, scored.metrics | metrics)


class OfflineSource(RolloutSource):
    """Reads groups that come with the data: scored ones, or a warm start's examples."""

    def __init__(self, prompts: PromptSupply, reader: Reader, config: Config) -> None:
        self._prompts, self._reader, self._config = prompts, reader, config

    def rollout(self, state: TrainerState) -> RolloutBatch:
        skipped = self._prompts.skipped
        groups = tuple(map(self._reader.group, self._prompts.take(self._config.sampling.prompts)))
        metrics: dict[str, float] = {"skipped_rows": self._prompts.skipped - skipped}
        if self._config.data.max_sequence_tokens:
            metrics["cut_completions"] = sum(map(self._reader.count_cut, groups))
        return RolloutBatch(groups, metrics)
