"""The gradient of some of a batch's completions, micro-batch by micro-batch."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from umbel.config.objective import ObjectiveConfig
from umbel.distributed.replicas import Replicas
from umbel.groups import ScoredGroup
from umbel.model.packing import MicroBatch, Sample
from umbel.model.reference import Reference
from umbel.objective.batch import Batch, Place
from umbel.objective.listwise import likelihood, listwise_loss
from umbel.objective.loss import LossInputs, policy_loss
from umbel.objective.own_loss import OwnLoss
from umbel.system.transfers import upload
from umbel.training.micro_batching import MicroBatchPlanner

Logprobs = dict[Place, Tensor]  # each [tokens]


@dataclass
class CachedLogprobs:
    """The log-probs that hold for a whole step."""

    old: Logprobs = field(default_factory=dict)
    reference: Logprobs = field(default_factory=dict)


class Gradient:
    def __init__(
        self,
        weights: Replicas,
        reference: Reference | None,
        objective: ObjectiveConfig,
        planner: MicroBatchPlanner,
        own_loss: OwnLoss | None = None,
    ) -> None:
        self.planner, self._own_loss = planner, own_loss
        self._weights, self._policy = weights, weights.policy
        self._reference, self._objective = reference, objective

    def prepare(self, batch: Batch) -> CachedLogprobs:
        """What must be computed before the weights move. The first update supplies its own."""
        cached = CachedLogprobs()

        def compute() -> None:
            for part in batch.parts[1:]:
                cached.old |= self._own_logprobs(batch.groups, part)
            if self._reference and self._reference.is_the_policy():
                cached.reference = cached.old  # so that the KL is exactly zero, and costs no pass
            elif self._reference:
                tower = self._policy.tower
                with self._reference.applied(), tower.apart() if tower else nullcontext():
                    for part in batch.parts:
                        cached.reference |= self._own_logprobs(batch.groups, part)

        self._weights.compute(compute)
        return cached

    def logprobs(self, groups: Sequence[ScoredGroup], places: Sequence[Place]) -> Logprobs:
        """From all processes, at the current weights, without a gradient."""
        shares = self._weights.compute(
            lambda: {
                k: v.to("cpu", copy=True) for k, v in self._own_logprobs(groups, places).items()
            }
        )
        return {place: logprobs for share in shares for place, logprobs in share.items()}

    def add(
        self, batch: Batch, part: Sequence[Place], cached: CachedLogprobs, loss_scale: float
    ) -> dict[str, float]:
        """Add the gradient of this process's share of `part` to the parameters'. Returns sums of
        what is logged."""
        micro_batches, sums = self._micro_batches(batch.groups, part), defaultdict[str, Any](float)
        listwise = self._objective.surrogate == "listwise"
        elsewhere = self._without_grad(_with_split_groups(micro_batches)) if listwise else {}
        if tower := self._policy.tower:
            tower.clear_gradients()
        for micro_batch in self._weights.in_step(micro_batches):
            if not micro_batch.is_precomputed:
                self._policy.speedups.release()  # its memory serves those that are left
            with torch.enable_grad(), self._policy.computing():
                if not micro_batch.samples:  # it only keeps step with the other processes
                    (0 * self._policy(micro_batch).sum()).backward()
                    continue
                loss, logged = self._loss(batch, micro_batch, cached, elsewhere)
                (loss * loss_scale).backward()
            for name, value in logged.items():
                sums[name] += value
            sums["computed_tokens"] += micro_batch.computed_tokens
            sums["replayed_tokens"] += micro_batch.tokens * micro_batch.is_precomputed
        if tower:
            with self._policy.computing():
                tower.backward()
        return {name: float(value) for name, value in sums.items()}

    def _loss(
        self, batch: Batch, micro_batch: MicroBatch, cached: CachedLogprobs, elsewhere: Logprobs
    ) -> tuple[Tensor, dict[str, Tensor]]:
        objective = self._objective
        bonus = objective.entropy_bonus * objective.updates / batch.tokens
        own = self._own_loss
        with_entropy = bool(bonus or (own and own.asks_for("entropy")))
        found = self._policy(micro_batch, self.planner.checkpointing(micro_batch), with_entropy)
        policy_logprobs, entropy = found if with_entropy else (found, None)  # each [tokens]
        here = _by_place(micro_batch, policy_logprobs)
        for place, logprobs in here.items():
            cached.old.setdefault(place, logprobs.detach())  # the weights have not moved yet
        tokens = replace(_tokens(batch, list(here), policy_logprobs, cached), entropy=entropy)
        loss, logged = policy_loss(
            tokens, objective, partial(own, step=batch.step) if own else None
        )
        if bonus and entropy is not None:
            loss = loss - bonus * (entropy * tokens.trained_mask).sum()
        if objective.surrogate == "listwise":
            loss = loss + self._listwise(batch, here, elsewhere)
        return loss, logged | {"loss": loss.detach()}

    def _listwise(self, batch: Batch, here: Logprobs, elsewhere: Logprobs) -> Tensor | float:
        """A split group's other completions enter as constants, so the micro-batches' gradients add
        up."""
        total: Tensor | float = 0.0
        logprobs, objective = elsewhere | here, self._objective
        for number in dict.fromkeys(number for number, _ in here):
            group = batch.groups[number]
            scores = {
                index: score
                for index, score in enumerate(group.scores)
                if score is not None and (number, index) in logprobs
            }
            if not scores:
                continue
            likelihoods = [
                likelihood(logprobs[number, i], group.completions[i].trained_mask, objective)
                for i in scores
            ]
            loss = listwise_loss(torch.stack(likelihoods), list(scores.values()), objective)
            share = sum((number, index) in here for index in scores) / len(scores)
            total = (
                total + loss - (1 - share) * loss.detach()
            )  # each micro-batch logs only its share
        return total * objective.updates / len(batch.groups)

    def _micro_batches(
        self, groups: Sequence[ScoredGroup], places: Sequence[Place]
    ) -> list[MicroBatch]:
        """This process's. Groups are assigned whole, by their tokens."""
        completions = {(n, i): groups[n].completions[i] for n, i in places}
        samples = [
            Sample(n, i, groups[n].prompt.ids, each.ids, each.trained_mask)
            for (n, i), each in completions.items()
        ]
        costs = {sample.group: len(sample.prompt_ids) for sample in samples}
        for sample in samples:
            costs[sample.group] += len(sample.completion_ids)
        world = self._weights.world
        owners = dict(zip(costs, world.balanced(list(costs.values())), strict=True))
        return self.planner.micro_batches(
            [each for each in samples if owners[each.group] == world.rank]
        )

    def _own_logprobs(self, groups: Sequence[ScoredGroup], places: Sequence[Place]) -> Logprobs:
        return self.planner.retrying(
            lambda: self._without_grad(self._micro_batches(groups, places))
        )

    @torch.no_grad()
    def _without_grad(self, micro_batches: Sequence[MicroBatch]) -> Logprobs:
        found: Logprobs = {}
        with self._policy.computing():
            for micro_batch in self._weights.in_step(micro_batches):
                found |= _by_place(micro_batch, self._policy(micro_batch))
        return found


def _by_place(micro_batch: MicroBatch, logprobs: Tensor) -> Logprobs:
    return {
        (m.group, m.index): piece
        for m, piece in zip(micro_batch.samples, micro_batch.split(logprobs), strict=True)
    }


def _with_split_groups(micro_batches: Sequence[MicroBatch]) -> list[MicroBatch]:
    held = [{sample.group for sample in micro_batch.samples} for micro_batch in micro_batches]
    everywhere = sorted(number for numbers in held for number in numbers)
    split = {number for number, copies in groupby(everywhere) if len(list(copies)) > 1}
    return [
        micro_batch
        for micro_batch, numbers in zip(micro_batches, held, strict=True)
        if numbers & split
    ]


def _tokens(
    batch: Batch, places: list[Place], policy_logprobs: Tensor, cached: CachedLogprobs
) -> LossInputs:
    completions = [batch.groups[number].completions[index] for number, index in places]

    def tensor(values: list[Any], dtype: torch.dtype = torch.float32) -> Tensor:
        return upload(values, policy_logprobs.device, dtype)

    owners = tensor([n for n, each in enumerate(completions) for _ in each.ids], torch.long)
    sampled = [logprob for each in completions for logprob in each.sampler_logprobs]
    return LossInputs(
        policy_logprobs,
        old_logprobs=torch.cat([cached.old[place] for place in places]),
        advantages=tensor([batch.advantages[number][index] for number, index in places])[owners],
        weights=tensor([batch.weights[place] for place in places])[owners],
        trained_mask=tensor([m for each in completions for m in each.trained_mask], torch.bool),
        owners=owners,
        reference_logprobs=(
            torch.cat([cached.reference[place] for place in places]) if cached.reference else None
        ),
        sampler_logprobs=tensor(sampled) if sampled else None,
    )
