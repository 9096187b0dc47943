"""AdamW on fp32 master weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from umbel.config.schema import OptimizerConfig
from umbel.errors import InputError
from umbel.training.schedule import learning_rate


class Optimizer:
    """An fp32 parameter is its own master. Others get a copy: in bf16, small updates round away."""

    def __init__(self, model: nn.Module, config: OptimizerConfig, total_updates: int) -> None:
        self.updates = 0
        self._config, self._total_updates = config, total_updates
        self.masters: dict[Tensor, Tensor] = {
            parameter: parameter if parameter.dtype == torch.float32 else parameter.detach().float()
            for parameter in model.parameters()
            if parameter.requires_grad
        }
        if not self.masters:
            raise InputError("model: all of its parameters are frozen. Call requires_grad_(True).")
        masters = list(self.masters.values())
        self._adamw = torch.optim.AdamW(
            [
                {"params": [m for m in masters if m.ndim > 1], "weight_decay": config.weight_decay},
                {"params": [m for m in masters if m.ndim <= 1], "weight_decay": 0.0},
            ],
            betas=config.adam_betas,
            fused=masters[0].device.type in ("cpu", "cuda") or None,
        )

    @property
    def learning_rate(self) -> float:
        """That of the next update."""
        return learning_rate(self._config, self.updates, self._total_updates)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Within this, backward passes add to the masters' gradients, in fp32, from zero."""
        self.clear()
        with ExitStack() as hooks:
            for parameter, master in self.masters.items():
                if master is not parameter:
                    hook = partial(_move_gradient, master=master)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield

    def gradient_norm(self, loss_scale: float = 1.0) -> Tensor:
        """The norm of the accumulated gradient, after dividing it by `loss_scale`."""
        for master in self.masters.values():
            if master.grad is None:  # skipped rows still decay the moments, as if computed
                master.grad = torch.zeros_like(master)
            elif loss_scale != 1:
                master.grad /= loss_scale
        gradients = [m.grad for m in self.masters.values() if m.grad is not None]
        return nn.utils.get_total_norm(gradients)

    @torch.no_grad()
    def step(self, gradient_norm: Tensor) -> None:
        if 0 < self._config.max_grad_norm < gradient_norm:
            nn.utils.clip_grads_with_norm_(
                self.masters.values(), self._config.max_grad_norm, gradient_norm
            )
        for group in self._adamw.param_groups:
            group["lr"] = self.learning_rate
        self._adamw.step()
        self.updates += 1
        for parameter, master in self.masters.items():
            if master is not parameter:
                parameter.copy_(master)

    def clear(self) -> None:
        """Free the gradients, so that sampling can use their memory."""
        for parameter, master in self.masters.items():
            parameter.grad = master.grad = None


def _move_gradient(parameter: Tensor, master: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = (
        parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    )
    parameter.grad = None
