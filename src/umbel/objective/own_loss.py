"""A user's `objective.loss`.

It is called on one completion at a time. A micro-batch holds whole completions, so whatever the
function computes, its gradient cannot depend on how the step is cut or on who shares it.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from umbel.config.objective import ObjectiveConfig
from umbel.errors import InputError, brief
from umbel.objective.functions import Function, failures_explained
from umbel.objective.loss import PER_TOKEN, SETTINGS, Logged, LossInputs, ratio_of
from umbel.system.importing import import_function

_KEY = "objective.loss"


class OwnLoss:
    def __init__(self, objective: ObjectiveConfig) -> None:
        self._objective, offered = objective, (*PER_TOKEN, *SETTINGS, "step")
        function = import_function(objective.loss, _KEY)
        self.function = Function(function, _KEY, offered, objective.options)

    def asks_for(self, name: str) -> bool:
        return name in self.function.names

    def __call__(self, tokens: LossInputs, step: int) -> tuple[Tensor, Logged]:
        """Each token's loss, and what is logged of it. Observations are left out, and get 0."""
        loss, logged = self._losses(tokens, step)
        # The function may return a constant for some completions, and there must be a graph.
        return loss + 0 * tokens.policy_logprobs.masked_fill(~tokens.trained_mask, 0), logged

    def _losses(self, tokens: LossInputs, step: int) -> tuple[Tensor, Logged]:
        objective, places = self._objective, tokens.trained_mask.nonzero()[:, 0]
        sizes = tokens.owners[places].unique_consecutive(return_counts=True)[1].tolist()
        constants = {name: getattr(objective, name) for name in SETTINGS} | {"step": step}
        pieces = {
            name: (ratio_of(tokens, objective) if name == "ratio" else getattr(tokens, name))
            for name in self.function.names
            if name in PER_TOKEN
        }
        # Each is a copy, which the function may change in place.
        pieces = {name: [*map(torch.clone, v[places].split(sizes))] for name, v in pieces.items()}
        found = defaultdict[str, list[Tensor]](list)
        for number, size in enumerate(sizes):
            given = constants | {name: each[number] for name, each in pieces.items()}
            for name, values in self._of_completion(given, size).items():
                found[name].append(values.float())
        if any(len(each) != len(sizes) for each in found.values()):
            raise InputError(
                f"{self.function.label} logs some names only at times. Log all always."
            )
        zeros = torch.zeros_like(tokens.policy_logprobs, dtype=torch.float32)
        whole = {name: zeros.index_put((places,), torch.cat(each)) for name, each in found.items()}
        return whole.pop("loss"), whole

    def check(self, has_sampler: bool) -> None:
        """Raise unless it can train, as far as made-up completions show."""
        objective, label = self._objective, self.function.label
        if self.asks_for("sampler_logprobs") and not has_sampler:
            raise InputError(
                f"{label} asks for sampler_logprobs, but the completions come with the data. "
                "Ask for old_logprobs."
            )
        usual = ObjectiveConfig(algorithm=objective.algorithm)
        for key in (*SETTINGS, "ratio"):
            if getattr(objective, key) != getattr(usual, key) and not self.asks_for(key):
                raise InputError(
                    f"objective.{key}: it has no effect, as your loss does not ask for it. Add "
                    "an argument of that name, or remove the key."
                )
        first, again = (self._gradient([1.0, -0.5, 0.0]) for _ in range(2))
        if first is None:
            raise InputError(
                f"{label} has no gradient. Compute it from policy_logprobs, ratio or entropy, "
                "with torch and without detaching them all."
            )
        if again is None or not torch.allclose(first, again, equal_nan=True):
            raise InputError(
                f"{label} has another gradient when called again, so training would depend on how "
                "a step is cut. Keep no state in it, and draw nothing random."
            )
        if objective.skip_zero_advantage:
            at_zero = self._gradient([0.0] * 3)
            if at_zero is not None and at_zero.any():
                raise InputError(
                    "objective.skip_zero_advantage: your loss has a gradient where the advantage "
                    "is 0, which skipping would lose. Remove the key."
                )

    def _of_completion(self, given: Mapping[str, Any], size: int) -> Logged:
        with failures_explained(self.function.label):
            found = self.function(given.__getitem__)
        is_pair = isinstance(found, tuple) and len(found) == 2 and isinstance(found[1], Mapping)
        loss, logged = found if is_pair else (found, {})
        named = {"loss": loss} | {f"loss/{name}": values for name, values in logged.items()}
        for name, values in named.items():
            if not isinstance(values, Tensor) or values.shape != (size,):
                is_tensor = isinstance(values, Tensor)
                what = f"a tensor of shape {list(values.shape)}" if is_tensor else brief(values)
                raise InputError(
                    f"{self.function.label} returned {what} as {name}, for {size} tokens. Return "
                    "a tensor with a value for each token: umbel averages it."
                )
        return named

    @torch.enable_grad()
    def _gradient(self, advantages: list[float]) -> Tensor | None:
        """By the log-probs and the entropy of three made-up completions."""
        owners = torch.arange(3).repeat_interleave(torch.tensor([5, 9, 6]))
        noise = torch.rand(5, len(owners), generator=torch.Generator().manual_seed(0))
        leaves = noise[:2].clone().requires_grad_()
        logprobs = -0.1 - 3 * leaves[0]
        old, reference, sampler = logprobs.detach() + 0.1 * (noise[2:] - 0.5)
        values, mask = torch.tensor(advantages)[owners], torch.ones_like(owners, dtype=torch.bool)
        tokens = LossInputs(
            logprobs, old, values, mask, mask, owners, reference, sampler, leaves[1]
        )
        loss = self._losses(tokens, 1)[0].sum()
        return (
            torch.autograd.grad(loss, leaves, allow_unused=True)[0] if loss.requires_grad else None
        )


def needs_reference(objective: ObjectiveConfig, own: OwnLoss | None) -> bool:
    return bool(objective.beta or (own and own.asks_for("reference_logprobs")))
