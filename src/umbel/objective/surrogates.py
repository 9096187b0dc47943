"""The built-in losses of each token. They are written as a user's `objective.loss` is."""

import torch
from torch import Tensor

_WithLogged = tuple[Tensor, dict[str, Tensor]]


def clipped(
    ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float, ratio_cap: float | None
) -> _WithLogged:
    """Schulman et al. 2017 (PPO)."""
    bounded = ratio.clamp(1 - clip_low, 1 + clip_high)
    capped = ratio.clamp(max=ratio_cap) if ratio_cap else ratio
    gain = torch.minimum(capped * advantages, bounded * advantages)
    return -gain, {"clipped": gain != ratio * advantages}


def cispo(
    policy_logprobs: Tensor, ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> _WithLogged:
    """MiniMax 2025: a clipped token keeps its gradient."""
    bounded = ratio.clamp(1 - clip_low, 1 + clip_high).detach()
    is_clipped = (bounded != ratio) & (advantages != 0)
    return -bounded * advantages * policy_logprobs, {"clipped": is_clipped}


def sapo(ratio: Tensor, advantages: Tensor, sapo_positive: float, sapo_negative: float) -> Tensor:
    """Gao et al. 2025."""
    temperature = torch.where(advantages > 0, sapo_positive, sapo_negative)
    return -torch.sigmoid(temperature * (ratio - 1)) * 4 / temperature * advantages


def cross_entropy(policy_logprobs: Tensor) -> Tensor:
    return -policy_logprobs
