"""Choose each row's next token. Filters and penalties steer the choice and nothing else."""

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from umbel.config.schema import SamplingConfig
from umbel.model.head import tempered_logprobs
from umbel.native import softmax
from umbel.native.library import Library

_BLOCK = 128  # tokens; most vocabularies are a multiple of it
_USUAL_NUCLEUS = 1024  # sorting this many tokens nearly always finds where top-p ends
_DIGIT_BITS = 10  # three such digits hold every fp32 from 0 to 1


def choose_tokens(
    logits: Tensor,  # [rows, vocabulary]
    uniforms: Tensor,  # [rows] in [0, 1); a negative one asks for the likeliest token
    seen_ids: Tensor | None,  # [rows, any number], for the repetition penalty
    settings: SamplingConfig,
    library: Library | None,
    banned_id: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's token, its log-prob and the entropy, all [rows]. Nothing here waits for the
    device, and no shape depends on a value. `banned_id` is never chosen, but as with any filter the
    log-prob is that of the whole distribution."""
    if banned_id is not None and banned_id < logits.shape[1]:
        banned, allowed = logits[:, banned_id].float(), logits.clone()
        allowed[:, banned_id] = -torch.inf
        token_ids, logprobs, entropy = choose_tokens(allowed, uniforms, seen_ids, settings, library)
        lead = (banned - logits.gather(1, token_ids[:, None])[:, 0]) / settings.temperature
        return token_ids, logprobs - softplus(lead + logprobs), entropy
    if library and not settings.filters:
        return softmax.draw(library, logits, settings.temperature, uniforms)
    logprobs = tempered_logprobs(logits, settings.temperature)
    weights = logprobs.exp()
    entropy = -(weights * logprobs).nansum(-1)  # an impossible token gives 0 * -inf
    if seen_ids is not None:
        # Keskar et al. 2019 (CTRL), with negative logits multiplied so that they fall too.
        penalty, seen = settings.repetition_penalty or 1, logits.gather(1, seen_ids).float()
        lowered = torch.where(seen < 0, seen * penalty, seen / penalty)
        logits = logits.float().scatter(1, seen_ids, lowered)
        weights = tempered_logprobs(logits, settings.temperature).exp()
    weights = filtered(weights, settings)
    token_ids = torch.where(uniforms < 0, weights.argmax(-1), _draw(weights, uniforms))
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
    """The least weight that top-p keeps: [rows, 1]."""
    wanted = top_p * weights.sum(-1, keepdim=True)
    if weights.is_cpu:  # where looking at a value costs nothing
        largest = weights.topk(min(_USUAL_NUCLEUS, weights.shape[1])).values
        if ((mass := largest.cumsum(-1))[:, -1:] >= wanted).all():
            return largest.gather(1, torch.searchsorted(mass, wanted))
    return _floor_by_digits(weights, wanted)


def _floor_by_digits(weights: Tensor, wanted: Tensor) -> Tensor:
    """Positive floats are ordered as their bits are, so the floor is found a digit at a time, from
    the mass under each value of the digit, with no sort."""
    bits, base = weights.view(torch.int32), 1 << _DIGIT_BITS
    floor = torch.zeros_like(wanted, dtype=torch.int32)
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        ranks = (base - 1 - ((bits >> shift) & (base - 1))).long()  # the largest first
        masses = weights.new_zeros(len(weights), base).scatter_add_(1, ranks, weights)
        rank, before = _crossing(masses, wanted)
        wanted, weights = wanted - before, weights.masked_fill(ranks != rank, 0)
        floor += ((base - 1 - rank) << shift).int()
    return floor.view(torch.float32)


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Invert the cumulative distribution: one number a token, and far cheaper than multinomial.
    A block is found first, since a running sum over a whole vocabulary is slow and loses digits."""
    rows, vocabulary = weights.shape
    weights = pad(weights, (0, -vocabulary % _BLOCK)) if vocabulary % _BLOCK else weights
    blocks = weights.view(rows, -1, _BLOCK)
    masses = blocks.sum(-1)
    point = uniforms[:, None] * masses.sum(-1, keepdim=True)
    block, before = _crossing(masses, point)
    within = blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0]
    return (block * _BLOCK + _crossing(within, point - before)[0])[:, 0]


def _crossing(weights: Tensor, point: Tensor) -> tuple[Tensor, Tensor]:
    """Where the running sum of `weights` passes `point`, and the sum before that: each [rows, 1].
    However the sums are rounded, that place has some weight."""
    mass = weights.cumsum(-1).masked_fill_(weights == 0, -1)
    passed = (mass > point.clamp(min=0)) | (mass == mass.amax(-1, keepdim=True))
    place = passed.to(torch.uint8).argmax(-1, keepdim=True)  # the first
    return place, (mass - weights).gather(1, place)
