"""One update: the gradient of a batch, pack by pack, then a step of the optimizer."""

from collections.abc import Callable

import torch
from torch import Tensor

from umbel.config.schema import MemoryConfig, ObjectiveConfig
from umbel.errors import TrainingError
from umbel.model.packing import Member, Pack
from umbel.model.policy import Policy
from umbel.objective.batch import Batch
from umbel.objective.loss import policy_loss
from umbel.training.optimizer import Optimizer
from umbel.training.signals import uninterrupted
from umbel.training.sizing import needs_checkpointing, pack_budget

_MOST_SKIPS_IN_A_ROW = 3


class Updater:
    def __init__(
        self,
        policy: Policy,
        optimizer: Optimizer,
        objective: ObjectiveConfig,
        memory: MemoryConfig,
        warn: Callable[[str], None],
    ) -> None:
        self._policy, self._optimizer, self._warn = policy, optimizer, warn
        self._objective, self._memory = objective, memory
        self._skips_in_a_row = 0
        # In fp16 small gradients vanish, unless the loss is scaled up first.
        self._loss_scale = 2.0**14 if policy.model.dtype == torch.float16 else 1.0

    def update(self, batch: Batch) -> dict[str, float]:
        """Move the weights, and return the update's metrics."""
        try:
            metrics, norm = self.accumulate(batch)
            while not norm.isfinite() and self._loss_scale > 1:
                self._loss_scale /= 4
                metrics, norm = self.accumulate(batch)
            metrics |= {"grad_norm": norm.item(), "learning_rate": self._optimizer.learning_rate}
            if norm.isfinite():
                self._skips_in_a_row = 0
                with uninterrupted():
                    self._optimizer.step(norm)
            else:
                self._skip()
            return metrics
        finally:
            self._optimizer.clear()

    def accumulate(self, batch: Batch) -> tuple[dict[str, float], Tensor]:
        """Leave the batch's gradient on the master weights. Returns metrics and its norm."""
        members = [
            Member(n, i, batch.groups[n].prompt.ids, batch.groups[n].completions[i].ids)
            for n, i in batch.movers()
        ]
        loss, tokens = 0.0, 0
        with self._optimizer.accumulating(), torch.enable_grad():
            budget = pack_budget(self._memory, self._policy, members)
            for pack in self._policy.packs(members, budget):
                loss += self._backward(batch, pack)
                tokens += pack.tokens
        metrics = {"loss": loss, "computed_tokens": tokens}
        return metrics, self._optimizer.gradient_norm(self._loss_scale)

    def _backward(self, batch: Batch, pack: Pack) -> float:
        checkpointing = needs_checkpointing(self._memory, self._policy, pack.tokens)
        policy_logprobs = self._policy(pack, checkpointing)  # [tokens]
        advantages: list[float] = []
        trained_mask: list[bool] = []
        for member in pack.members:
            advantages += [batch.advantages[member.group][member.index]] * len(
                member.completion_ids
            )
            trained_mask += batch.groups[member.group].completions[member.index].trained_mask
        loss = policy_loss(
            policy_logprobs,
            policy_logprobs.detach(),  # one update per batch: the old policy is this one
            policy_logprobs.new_tensor(advantages),
            policy_logprobs.new_tensor(trained_mask, dtype=torch.bool),
            batch.divisor,
            self._objective,
        )
        (loss * self._loss_scale).backward()
        return loss.item()

    def _skip(self) -> None:
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise TrainingError(
                f"The gradient was not finite in {self._skips_in_a_row} updates in a row, and none "
                'was applied. Lower optimizer.learning_rate, or set dtype = "float32".'
            )
        self._warn("The gradient was not finite, so this update was skipped.")
