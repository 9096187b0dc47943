"""Choose each row's next token. Filters and penalties steer the choice and nothing else."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from umbel.config.schema import SamplingConfig
from umbel.model.head import tempered_logprobs

_USUAL_NUCLEUS = 1024  # sorting this many tokens nearly always finds where top-p ends


def choose_tokens(
    logits: Tensor,  # [rows, vocabulary]
    uniforms: Tensor,  # [rows] in [0, 1); a negative one asks for the likeliest token
    seen_ids: Sequence[Collection[int]],  # per row, for the repetition penalty
    settings: SamplingConfig,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's token, its log-prob and the entropy, all [rows]."""
    logprobs = tempered_logprobs(logits, settings.temperature)
    weights = logprobs.exp()
    entropy = -(weights * logprobs).nansum(-1)  # an impossible token gives 0 * -inf
    if settings.repetition_penalty not in (None, 1):
        penalised = _penalise(logits.float(), seen_ids, settings.repetition_penalty or 1)
        weights = tempered_logprobs(penalised, settings.temperature).exp()
    weights = filtered(weights, settings)
    token_ids = _draw(weights, uniforms.to(weights.device))
    if (uniforms < 0).any():
        token_ids = torch.where(uniforms.to(weights.device) < 0, weights.argmax(-1), token_ids)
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
    for count in (min(_USUAL_NUCLEUS, weights.shape[1]), weights.shape[1]):
        largest = weights.topk(count).values
        mass = largest.cumsum(-1)
        if (mass[:, -1:] >= wanted).all():
            break
    return largest.gather(1, torch.searchsorted(mass, wanted).clamp(max=count - 1))


def _penalise(logits: Tensor, seen_ids: Sequence[Collection[int]], penalty: float) -> Tensor:
    """Keskar et al. 2019 (CTRL), with negative logits multiplied so that they fall too."""
    rows = [row for row, ids in enumerate(seen_ids) for _ in ids]
    places = tuple(torch.tensor([rows, [i for ids in seen_ids for i in ids]], device=logits.device))
    seen = logits[places]
    return logits.index_put(places, torch.where(seen < 0, seen * penalty, seen / penalty))


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Invert the cumulative distribution: one number a token, and far cheaper than multinomial."""
    mass = weights.cumsum(-1)
    total = mass[:, -1:]
    # Strictly below the total, so that rounding cannot select a token of weight zero at the end.
    point = torch.minimum(uniforms.clamp(min=0)[:, None] * total, total * (1 - 2**-23))
    return torch.searchsorted(mass, point, right=True)[:, 0].clamp(max=weights.shape[1] - 1)
