"""Choose each row's next token. Filters and penalties steer the choice and nothing else."""

import torch
from torch import Tensor

from umbel.config.schema import SamplingConfig
from umbel.model.head import tempered_logprobs
from umbel.native import softmax
from umbel.native.library import library_for

_USUAL_NUCLEUS = 1024  # sorting this many tokens nearly always finds where top-p ends


def choose_tokens(
    logits: Tensor,  # [rows, vocabulary]
    uniforms: Tensor,  # [rows] in [0, 1); a negative one asks for the likeliest token
    seen_mask: Tensor | None,  # [rows, vocabulary], for the repetition penalty
    settings: SamplingConfig,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's token, its log-prob and the entropy, all [rows]. Off a CPU, nothing here waits
    for the device."""
    if not settings.filters and (library := library_for(logits)):
        return softmax.draw(library, logits, settings.temperature, uniforms)
    logprobs = tempered_logprobs(logits, settings.temperature)
    weights = logprobs.exp()
    entropy = -(weights * logprobs).nansum(-1)  # an impossible token gives 0 * -inf
    if seen_mask is not None:
        # Keskar et al. 2019 (CTRL), with negative logits multiplied so that they fall too.
        penalty, logits = settings.repetition_penalty or 1, logits.float()
        lowered = torch.where(logits < 0, logits * penalty, logits / penalty)
        weights = tempered_logprobs(lowered.where(seen_mask, logits), settings.temperature).exp()
    weights = filtered(weights, settings)
    token_ids = _draw(weights, uniforms)
    if not uniforms.is_cpu or (uniforms < 0).any():
        token_ids = torch.where(uniforms < 0, weights.argmax(-1), token_ids)
    return token_ids, logprobs.gather(1, token_ids[:, None])[:, 0], entropy


def filtered(weights: Tensor, settings: SamplingConfig) -> Tensor:
    """Probabilities with zeros where top-k, top-p and min-p, in that order, rule a token out."""
    if settings.top_k and settings.top_k < weights.shape[1]:
        weights = _at_least(weights, weights.topk(settings.top_k).values[:, -1:])
    if settings.top_p and settings.top_p < 1:
        weights = _at_least(weights, _nucleus_floor(weights, settings.top_p))
    if settings.min_p:
        weights = _at_least(weights, settings.min_p * weights.amax(-1, keepdim=True))
    return weights


def _at_least(weights: Tensor, floor: Tensor) -> Tensor:
    return weights.masked_fill(weights < floor, 0)


def _nucleus_floor(weights: Tensor, top_p: float) -> Tensor:
    wanted = top_p * weights.sum(-1, keepdim=True)
    count = min(_USUAL_NUCLEUS, weights.shape[1]) if weights.is_cpu else weights.shape[1]
    largest = weights.topk(count).values
    if count < weights.shape[1] and not (largest.cumsum(-1)[:, -1:] >= wanted).all():
        largest = weights.topk(count := weights.shape[1]).values
    mass = largest.cumsum(-1)
    return largest.gather(1, torch.searchsorted(mass, wanted).clamp(max=count - 1))


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Invert the cumulative distribution: one number a token, and far cheaper than multinomial."""
    mass = weights.cumsum(-1)
    total = mass[:, -1:]
    # Strictly below the total, so that rounding cannot select a token of weight zero at the end.
    point = torch.minimum(uniforms.clamp(min=0)[:, None] * total, total * (1 - 2**-23))
    return torch.searchsorted(mass, point, right=True)[:, 0].clamp(max=weights.shape[1] - 1)
