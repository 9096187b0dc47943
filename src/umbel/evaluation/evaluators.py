"""Measure the model on held-out prompts: by sampling, by ranking completions, or by its loss."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from statistics import fmean

import torch

from umbel.config import Config
from umbel.config.objective import ObjectiveConfig
from umbel.data.scored import Reader
from umbel.evaluation.heldout import Evaluator, Measures
from umbel.groups import Prompt, RolloutBatch, ScoredGroup
from umbel.objective.advantages import has_zero_variance, scored
from umbel.objective.listwise import likelihood, listwise_loss
from umbel.rewards.arguments import TrainerState
from umbel.rewards.scoring import Scorer
from umbel.rollouts.rollout import Rollout
from umbel.sampling.engine import Request
from umbel.system.randomness import Stream
from umbel.training.gradient import Gradient


class OnlineEvaluator:
    def __init__(self, rollout: Rollout, scorer: Scorer, config: Config) -> None:
        self._rollout, self._scorer, self._config = rollout, scorer, config

    def evaluate(
        self, prompts: Sequence[Prompt], state: TrainerState
    ) -> tuple[RolloutBatch, Measures]:
        config, scorer = self._config, self._scorer
        samples, greedy = config.evaluation.samples, int(config.evaluation.greedy)
        # No step in the key: every evaluation uses the same random numbers, so what differs
        # between two of them is the model.
        requests = [
            Request(prompt, samples + greedy, (config.seed, Stream.EVALUATION, number), greedy)
            for number, prompt in enumerate(prompts)
        ]
        with_greedy = self._rollout.run(requests, config.sampling, state)
        groups = scorer.combine([group.part(slice(samples)) for group in with_greedy.groups])
        measures = {"reward": [scored(group.raw_scores) for group in groups]}
        for name in scorer.weights:
            measures[f"rewards/{name}"] = [scored(group.rewards[name]) for group in groups]
        measures["pass@1"] = passes = [scorer.passes(group) for group in groups]
        if samples > 1:
            measures[f"pass@{samples}"] = [[max(each)] if each else [] for each in passes]
        if greedy:
            greedy_part = [group.part(slice(samples, None)) for group in with_greedy.groups]
            measures["greedy"] = [scored(group.raw_scores) for group in greedy_part]
            measures["greedy_pass"] = [scorer.passes(group) for group in greedy_part]
            groups = tuple(map(_with_greedy, groups, greedy_part))
        times = "sampling_seconds", "reward_seconds"  # an evaluation logs only its whole time
        metrics = {name: v for name, v in with_greedy.metrics.items() if name not in times}
        return RolloutBatch(groups, metrics), measures


def _with_greedy(group: ScoredGroup, greedy_part: ScoredGroup) -> ScoredGroup:
    (completion,), (score,) = greedy_part.completions, greedy_part.raw_scores
    return replace(group, greedy=(completion.text, score), greedy_transcript=completion.transcript)


class OfflineEvaluator:
    """Does the model find the better completion likelier? The loss is the listwise one under any
    preset, since the value of the others says nothing offline."""

    def __init__(self, reader: Reader, gradient: Gradient, objective: ObjectiveConfig) -> None:
        self._reader, self._gradient, self._objective = reader, gradient, objective

    def evaluate(
        self, prompts: Sequence[Prompt], state: TrainerState
    ) -> tuple[RolloutBatch, Measures]:
        groups, objective = tuple(map(self._reader.group, prompts)), self._objective
        by_group = [{i: s for i, s in enumerate(group.scores) if s is not None} for group in groups]
        places = [(number, index) for number, each in enumerate(by_group) for index in each]
        logprobs = self._gradient.logprobs(groups, places)
        losses, by_model, by_length = [], [], []
        for number, (group, by_index) in enumerate(zip(groups, by_group, strict=True)):
            scores, completions = [*by_index.values()], [group.completions[i] for i in by_index]
            found = [
                likelihood(logprobs[number, index], completion.trained_mask, objective)
                for index, completion in zip(by_index, completions, strict=True)
            ]
            losses.append(
                [listwise_loss(torch.stack(found), scores, objective).item()] if found else []
            )
            by_model.append(agreements([value.item() for value in found], scores))
            by_length.append(agreements([-len(each.ids) for each in completions], scores))
        if fmean([pair for each in by_length for pair in each] or [1]) < 0.5:  # longer is better
            by_length = [[1 - pair for pair in each] for each in by_length]
        measures = {"loss": losses, "ranking_accuracy": by_model, "length_accuracy": by_length}
        return RolloutBatch(groups, {}), measures


class TargetEvaluator:
    """A warm start's loss on the held-out rows that have a target, after what `sampled` finds."""

    def __init__(self, reader: Reader, gradient: Gradient, sampled: Evaluator | None) -> None:
        self._reader, self._gradient, self._sampled = reader, gradient, sampled

    def evaluate(
        self, prompts: Sequence[Prompt], state: TrainerState
    ) -> tuple[RolloutBatch, Measures]:
        groups = {n: self._reader.group(each) for n, each in enumerate(prompts) if each.target}
        batch, measures = RolloutBatch(tuple(groups.values()), {}), Measures()
        if self._sampled:
            batch, measures = self._sampled.evaluate(prompts, state)
        if not groups:
            return batch, measures
        logprobs = self._gradient.logprobs([*groups.values()], [(n, 0) for n in range(len(groups))])
        losses: list[list[float]] = [[] for _ in prompts]
        for place, (number, group) in enumerate(groups.items()):
            trained = torch.tensor(group.completions[0].trained_mask)
            losses[number] = [-logprobs[place, 0][trained].mean().item()]
        return batch, measures | {"loss": losses}


def agreements(values: Sequence[float], scores: Sequence[float]) -> list[float]:
    """For each pair with unequal scores, whether `values` put it in order. A tie counts half."""
    return [
        0.5 if a == b else float((a > b) == (score_a > score_b))
        for (a, score_a), (b, score_b) in combinations(zip(values, scores, strict=True), 2)
        if not has_zero_variance([score_a, score_b])
    ]
