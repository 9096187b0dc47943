"""The policy loss."""

import torch
from torch import Tensor

from umbel.config.schema import ObjectiveConfig


def policy_loss(
    policy_logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    trained_mask: Tensor,
    divisor: int,
    objective: ObjectiveConfig,
) -> Tensor:
    """These tokens' share of the step's loss (Yu et al. 2025, DAPO). All are [tokens]."""
    # Masked before `exp`: an overflow there would survive being multiplied by zero.
    ratio = (policy_logprobs - old_logprobs).masked_fill(~trained_mask, 0).exp()
    clipped = ratio.clamp(1 - objective.clip_low, 1 + objective.clip_high)
    token_loss = -torch.minimum(ratio * advantages, clipped * advantages)
    return (token_loss * trained_mask).sum() / divisor
