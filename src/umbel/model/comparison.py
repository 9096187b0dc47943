"""Compare a way of computing log-probs with the model's own forward pass on separate rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from umbel.model.attention import UnsupportedModel
from umbel.model.head import tempered_logprobs
from umbel.model.packing import Ids, Member, Pack
from umbel.model.policy import Policy


def own_logprobs(model: Any, members: Sequence[Member], temperature: float) -> Tensor:
    """The slow, obvious twin of `Policy`: each member alone, with all its logits."""
    logprobs = []
    for member in members:
        ids = torch.tensor(member.prompt_ids + member.completion_ids, device=model.device)
        start = len(member.prompt_ids)
        logits = model(input_ids=ids[None], use_cache=False).logits[0, start - 1 : -1]
        logprobs.append(tempered_logprobs(logits, temperature).gather(1, ids[start:, None])[:, 0])
    return torch.cat(logprobs)


@torch.no_grad()
def require_same_logprobs(found: Tensor, expected: Tensor, model: Any, ids: Ids, what: str) -> None:
    """Raise `UnsupportedModel` if they differ by more than rounding. `ids` is any sample input."""
    tolerance = 2e-4
    if model.dtype != torch.float32:
        # Two correct computations differ by about 0.05 a token, and by more where logits are
        # large and so coarsely rounded: GPT-2's lie near -100.
        logits = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits
        tolerance = 0.1 + torch.finfo(model.dtype).eps * logits.float().abs().median().item()
    gap = (found - expected).abs().mean().item()
    if not gap <= tolerance:
        raise UnsupportedModel(f"{what} differs from its own forward pass by {gap:.2g} a token")


def require_same_training(policy: Policy, pack: Pack, what: str) -> None:
    """Raise `UnsupportedModel` unless `pack` gives the model's own log-probs and gradient."""
    model = policy.model
    # The gradient at the first layer's input has passed through every layer.
    offsets: list[Tensor] = []

    def add_offset(_module: Any, _inputs: Any, embedded: Tensor) -> Tensor:
        if not offsets:
            offsets.append(embedded.new_zeros(embedded.shape[-1]).requires_grad_())
        return embedded + offsets[0]

    with model.get_input_embeddings().register_forward_hook(add_offset), torch.enable_grad():
        found = policy(pack)
        expected = own_logprobs(model, pack.members, policy.temperature)
    require_same_logprobs(found, expected, model, pack.members[0].prompt_ids, what)
    grad, expected_grad = (
        torch.autograd.grad(logprobs.mean(), offsets)[0].float() for logprobs in (found, expected)
    )
    gap = (grad - expected_grad).norm()
    if not gap <= (2e-3 if model.dtype == torch.float32 else 0.2) * expected_grad.norm() + 1e-5:
        relative = gap / expected_grad.norm()
        raise UnsupportedModel(f"the gradient of {what} differs from its own by {relative:.1%}")
