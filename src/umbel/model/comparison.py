"""Compare a way of computing log-probs with the model's own forward pass on separate rows."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from umbel.data.image_processor import ImageProcessor
from umbel.model.attention.interface import UnsupportedModel
from umbel.model.head import tempered_logprobs
from umbel.model.packing import MicroBatch, Sample
from umbel.model.policy import Policy
from umbel.model.trie import Ids
from umbel.model.vision.features import own_inputs

WithGradient = tuple[Tensor, Tensor]  # log-probs, and the gradient of their mean


def own_logprobs(
    model: Any, samples: Sequence[Sample], temperature: float, images: ImageProcessor | None = None
) -> Tensor:
    """The slow, obvious reference implementation of `Policy`: each sample alone, with all its
    logits."""
    logprobs = []
    for sample in samples:
        inputs = own_inputs(model, images, sample.prompt_ids + sample.completion_ids)
        ids, start = inputs["input_ids"][0], len(sample.prompt_ids)
        logits = model(**inputs, use_cache=False).logits[0, start - 1 : -1]
        logprobs.append(tempered_logprobs(logits, temperature).gather(1, ids[start:, None])[:, 0])
    return torch.cat(logprobs)


class Comparison:
    """Its methods raise `UnsupportedModel` at a difference that is more than rounding. Call them
    outside `Policy.computing`."""

    def __init__(self, model: Any, ids: Ids) -> None:
        """`ids` is any sample input."""
        self._model, self._ids = model, ids

    def require_same_logprobs(self, found: Tensor, expected: Tensor, what: str) -> None:
        gap = (found.cpu() - expected.cpu()).abs().mean().item()
        if not gap <= self._tolerances[0]:
            raise UnsupportedModel(f"{what} differs from its own forward pass by {gap:.2g} a token")

    def require_same_training(self, policy: Policy, micro_batch: MicroBatch, what: str) -> None:
        with policy.computing():
            found, grad = self._with_gradient(lambda: policy(micro_batch))
        expected, expected_grad = self._with_gradient(
            lambda: own_logprobs(self._model, micro_batch.samples, policy.temperature)
        )
        self.require_same_logprobs(found, expected, what)
        self.require_same_gradient(grad, expected_grad, what)

    def require_same_gradient(self, found: Tensor, expected: Tensor, what: str) -> None:
        gap, size = (found - expected).norm(), expected.norm()
        if not gap <= self._tolerances[1] * size + 1e-5:
            raise UnsupportedModel(
                f"the gradient of {what} differs from its own by {gap / size:.1%}"
            )

    def _with_gradient(self, compute: Callable[[], Tensor]) -> WithGradient:
        """The gradient at the first layer's input, which has passed through every layer."""
        offsets: list[Tensor] = []

        def add_offset(_module: Any, _inputs: Any, embedded: Tensor) -> Tensor:
            if not offsets:
                offsets.append(embedded.new_zeros(embedded.shape[-1]).requires_grad_())
            return embedded + offsets[0]

        embeddings = self._model.get_input_embeddings()
        with embeddings.register_forward_hook(add_offset), torch.enable_grad():
            logprobs = compute()
            return logprobs.detach(), torch.autograd.grad(logprobs.mean(), offsets)[0].float().cpu()

    @cached_property
    def _tolerances(self) -> tuple[float, float]:
        """Of a log-prob, and of the gradient as a share of it."""
        model = self._model
        if model.dtype == torch.float32 and has_exact_products(model.device):
            return 2e-4, 2e-3
        # Two correct computations differ by about 0.05 a token, and by more where logits are
        # large and so coarsely rounded: GPT-2's lie near -100.
        ids = torch.tensor([self._ids], device=model.device)
        with torch.no_grad():
            size = model(input_ids=ids, use_cache=False).logits.float().abs().median().item()
        if model.dtype == torch.float32:  # products round their inputs, but sums are kept whole
            return 0.03 + 2**-10 * size, 0.1
        return 0.1 + torch.finfo(model.dtype).eps * size, 0.2


def has_exact_products(device: torch.device) -> bool:
    """Whether fp32 products keep all their bits. TF32 keeps ten, and flags, variables and
    containers can each turn it on, so this tries one."""
    values = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    exact, there = values.double() @ values.double(), values.to(device)
    return bool(((there @ there).cpu() - exact).norm() < 1e-5 * exact.norm())
