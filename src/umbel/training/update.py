"""A step's updates: each pass over the batch, each part of it, and what is logged of them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from umbel.config.objective import ObjectiveConfig
from umbel.config.training import MemoryConfig
from umbel.distributed.replicas import Replicas
from umbel.errors import OutOfMemory, TrainingError, either
from umbel.model.reference import Reference
from umbel.objective.batch import Batch, Place
from umbel.objective.own_loss import OwnLoss, needs_reference
from umbel.system.signals import uninterrupted
from umbel.training.gradient import CachedLogprobs, Gradient
from umbel.training.loss_scale import LossScale
from umbel.training.micro_batching import MicroBatchPlanner
from umbel.training.optimizer import Optimizer

_MOST_SKIPS_IN_A_ROW = 3


class Updater:
    def __init__(
        self,
        weights: Replicas,
        optimizer: Optimizer,
        objective: ObjectiveConfig,
        memory: MemoryConfig,
        own_loss: OwnLoss | None = None,
    ) -> None:
        self._weights, self._optimizer, self._objective = weights, optimizer, objective
        live = optimizer.named if weights.sharded else weights.trained
        needed = needs_reference(objective, own_loss)
        self.reference = Reference(live, in_place=weights.sharded) if needed else None
        planner = MicroBatchPlanner(memory, weights)
        self.gradient = Gradient(weights, self.reference, objective, planner, own_loss)
        self._skips_in_a_row = 0
        self._scale = LossScale(weights.dtype)
        self.failure: OutOfMemory | None = None  # that must end the run once its step is recorded

    def update(
        self, batch: Batch, step: int, before_moving: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """Move the weights, and return the metrics of that."""
        objective, totals = self._objective, defaultdict[str, float](float)
        self._weights.for_training()
        cached, done = self.gradient.prepare(batch), 0
        try:
            for part in batch.parts * objective.iterations:
                for name, value in self._update(batch, part, cached, before_moving).items():
                    totals[name] += value
                done += 1
        except OutOfMemory as error:
            if not done or self._optimizer.is_torn or self._weights.sharded:
                raise
            # The weights have left the last step behind, so only this one can be saved.
            self.failure = error
            self._weights.world.warn(f"Step {step} ends after {done} of its updates.")
        finally:
            self._optimizer.clear()
            self._weights.policy.speedups.release()
            if tower := self._weights.policy.tower:
                tower.release()
        before_moving()  # even if every update was skipped, the step is now as good as done
        if self.reference and objective.sync_every and step % objective.sync_every == 0:
            self.reference.move_toward(self._optimizer.values(), objective.sync_alpha)
        if self._weights.device.type == "mps":  # its cache grows until the machine swaps
            torch.mps.empty_cache()
        return self._metrics(totals, batch, done)

    def _update(
        self,
        batch: Batch,
        part: Sequence[Place],
        cached: CachedLogprobs,
        before_moving: Callable[[], None],
    ) -> dict[str, float]:
        sums, norm = self.accumulate(batch, part, cached)
        sums |= {"grad_norm": norm.item(), "learning_rate": self._optimizer.learning_rate}
        self._weights.policy.speedups.release()
        if not math.isfinite(sums["grad_norm"]):
            self._skip()
            return sums
        self._skips_in_a_row = 0
        self._weights.world.together(self._optimizer.reserve)
        before_moving()
        with uninterrupted():
            self._optimizer.step(norm)
        if tower := self._weights.policy.tower:
            tower.after_update()
        return sums

    def accumulate(
        self, batch: Batch, part: Sequence[Place], cached: CachedLogprobs
    ) -> tuple[dict[str, float], Tensor]:
        """Leave the gradient of `part` on the master weights. Returns logged sums and its norm."""
        before = set(cached.old)

        def attempt() -> dict[str, float]:
            for place in cached.old.keys() - before:  # from an attempt that was given up
                del cached.old[place]
            with self._optimizer.accumulating():
                return self.gradient.add(batch, part, cached, self._scale.value)

        while True:
            shares = self._weights.compute(lambda: self.gradient.planner.retrying(attempt))
            norm = self._optimizer.gradient_norm(self._scale.value)
            if not self._scale.wants_repeat(bool(norm.isfinite())):
                names = sorted({name for share in shares for name in share})
                return {name: sum(share.get(name, 0) for share in shares) for name in names}, norm

    def state_dict(self) -> dict[str, Any]:
        planner = self.gradient.planner.state_dict()
        return {"skips": self._skips_in_a_row, "sizing": planner} | self._scale.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._skips_in_a_row = state["skips"]
        self._scale.load_state_dict(state)
        self.gradient.planner.load_state_dict(state["sizing"])

    def _metrics(self, totals: dict[str, float], batch: Batch, updates: int) -> dict[str, float]:
        objective = self._objective
        tokens = batch.tokens * updates / objective.updates
        metrics = {name: totals[name] / updates for name in ("loss", "grad_norm", "learning_rate")}
        metrics |= {name: int(totals[name]) for name in ("computed_tokens", "replayed_tokens")}
        metrics |= {name: totals[name] / tokens for name in totals if name.startswith("loss/")}
        if self.reference:
            metrics["kl"] = totals["kl"] / tokens
        if updates > 1 and objective.surrogate in ("clipped", "cispo") and not objective.loss:
            metrics["clip_ratio"] = totals["clipped"] / tokens
        if totals["sampled"]:
            metrics["sampler_gap"] = totals["sampler_gap"] / totals["sampled"]
            if objective.corrects:
                metrics["corrected"] = totals["corrected"] / totals["sampled"]
        return metrics

    def _skip(self) -> None:
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            is_half = self._weights.dtype != torch.float32
            fix = either("lower optimizer.learning_rate", is_half and 'set dtype = "float32"')
            raise TrainingError(
                f"The gradient was not finite in {self._skips_in_a_row} updates in a row, and none "
                f"was applied. {fix}"
            )
        self._weights.world.warn("The gradient was not finite, so this update was skipped.")
