"""The loss of each token, for every online preset, and the KL term."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from umbel.config.objective import ObjectiveConfig
from umbel.objective import surrogates
from umbel.objective.functions import Function

# What a loss may ask for: the config's keys, and tensors with a value for each token.
SETTINGS = "clip_low", "clip_high", "ratio_cap", "sapo_positive", "sapo_negative"
PER_TOKEN = (
    *("policy_logprobs", "old_logprobs", "advantages", "ratio"),
    *("reference_logprobs", "sampler_logprobs", "entropy", "trained_mask"),
)
_SURROGATES = {
    name: Function(getattr(surrogates, name), "objective.surrogate", PER_TOKEN + SETTINGS, {})
    for name in ("clipped", "cispo", "sapo", "cross_entropy")
}
_LARGEST_LOG_RATIO = 30.0  # a product over a long completion would overflow


@dataclass(frozen=True)
class LossInputs:
    """Whole completions, end to end. Every field is [tokens]."""

    policy_logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    weights: Tensor  # in the update's loss
    trained_mask: Tensor
    owners: Tensor  # which completion a token belongs to, counting from 0
    reference_logprobs: Tensor | None = None
    sampler_logprobs: Tensor | None = None
    entropy: Tensor | None = None

    def gap(self, first: Tensor, second: Tensor) -> Tensor:
        """Masked here, before any `exp`: an overflow would survive being multiplied by zero."""
        return (first - second).masked_fill(~self.trained_mask, 0)

    def completion_sums(self, values: Tensor) -> Tensor:
        """At each token, the sum of `values` over its completion."""
        return torch.zeros_like(values).index_add(0, self.owners, values)[self.owners]


Logged = dict[str, Tensor]  # by name, each [tokens]
TokenLoss = Callable[[LossInputs], tuple[Tensor, Logged]]


def policy_loss(
    tokens: LossInputs, objective: ObjectiveConfig, own: TokenLoss | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """These tokens' share of the update's loss, and sums over them of what is logged. `own` takes
    the place of the objective's surrogate."""
    token_loss, logged = own(tokens) if own else _surrogate(tokens, objective)
    if tokens.sampler_logprobs is not None:
        gap = tokens.gap(tokens.old_logprobs, tokens.sampler_logprobs)
        logged |= {"sampler_gap": gap.abs(), "sampled": tokens.trained_mask}
        if objective.corrects:
            weight, logged["corrected"] = _correction(tokens, gap, objective)
            token_loss = token_loss * weight
    if tokens.reference_logprobs is not None:
        logged["kl"] = _kl(tokens, tokens.reference_logprobs, objective.weight_kl)
        # Through a product of ratios, every token's term has the gradient of the whole completion.
        is_summed = objective.ratio == "product" and objective.surrogate in ("clipped", "sapo")
        is_summed = is_summed and not own
        count = tokens.completion_sums(tokens.trained_mask.float()) if is_summed else 1
        if objective.beta:  # or the reference is there for a user's loss
            token_loss = token_loss + objective.beta * logged["kl"] * count
    sums = {name: (values.detach() * tokens.trained_mask).sum() for name, values in logged.items()}
    return (token_loss * tokens.weights * tokens.trained_mask).sum(), sums


def ratio_of(tokens: LossInputs, objective: ObjectiveConfig) -> Tensor:
    log_ratio = tokens.gap(tokens.policy_logprobs, tokens.old_logprobs)
    if objective.ratio != "token":
        log_ratio = tokens.completion_sums(log_ratio)
    if objective.ratio == "sequence":  # Zheng et al. 2025 (GSPO)
        log_ratio = log_ratio / tokens.completion_sums(tokens.trained_mask.float()).clamp(min=1)
    return log_ratio.clamp(max=_LARGEST_LOG_RATIO).exp()


def _surrogate(tokens: LossInputs, objective: ObjectiveConfig) -> tuple[Tensor, Logged]:
    """The built-in ones treat each token by itself, so they get all completions in one call."""
    if objective.surrogate == "listwise":
        return torch.zeros_like(tokens.policy_logprobs), {}

    def value_of(name: str) -> Any:
        if name in SETTINGS:
            return getattr(objective, name)
        if name == "ratio":
            return ratio_of(tokens, objective)
        return getattr(tokens, name).masked_fill(~tokens.trained_mask, 0)

    found = _SURROGATES[objective.surrogate](value_of)
    return found if isinstance(found, tuple) else (found, {})


def _correction(
    tokens: LossInputs, gap: Tensor, objective: ObjectiveConfig
) -> tuple[Tensor, Tensor]:
    """Each token's importance weight, and whether it was out of bounds."""
    weight = (gap if objective.correction_level == "token" else tokens.completion_sums(gap)).exp()
    bounded = weight.clamp(objective.correction_min, objective.correction_max)
    outside = bounded != weight
    return bounded.masked_fill(outside, 0) if objective.correction == "mask" else bounded, outside


def _kl(tokens: LossInputs, reference_logprobs: Tensor, weighted: bool) -> Tensor:
    """Schulman's k3 estimate. Weighted by the ratio, its gradient is that of the KL itself."""
    gap = tokens.gap(reference_logprobs, tokens.policy_logprobs)
    kl = gap.expm1() - gap
    return kl * tokens.gap(tokens.policy_logprobs, tokens.old_logprobs).exp() if weighted else kl
