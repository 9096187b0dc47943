"""The optimizer, on fp32 master weights."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from umbel.config.training import OptimizerConfig
from umbel.distributed.replicas import Replicas, buckets, filled_gradients
from umbel.errors import InputError, either
from umbel.model.memory import out_of_memory_explained
from umbel.training.algorithms import can_be_sharded, make_algorithm
from umbel.training.masters import CPU_BUCKET, GPU_BUCKET, SplitMaster, can_split
from umbel.training.schedule import learning_rate

_VALUES_AT_ONCE = 2**18


class Optimizer:
    def __init__(self, weights: Replicas, config: OptimizerConfig, total_updates: int) -> None:
        if not weights.trained:
            fix = "Call requires_grad_(True)."
            if weights.network.adapted:
                fix = "Load its adapter with PeftModel.from_pretrained(..., is_trainable=True)."
            raise InputError(f"model: all of its parameters are frozen. {fix}")
        if weights.sharded and not can_be_sharded(config):
            raise InputError(f"optimizer.name: {config.name}'s state cannot be sharded. Use adamw.")
        self.updates = 0
        self.is_torn = False  # whether an update failed half way
        self._weights, self._config, self._total_updates = weights, config, total_updates
        splits = weights.policy.plan.split_masters and not weights.sharded
        split = {p: SplitMaster(p) for p in weights.trained.values() if splits and can_split(p)}
        self._split = {each.handle: each for each in split.values()}
        # These two have the masters' shapes and gradients. `values` has their values.
        self.masters = {
            p: split[p].handle if p in split else weights.master(p)
            for p in weights.trained.values()
        }
        self.named = {name: self.masters[each] for name, each in weights.trained.items()}
        # The parameters whose masters are copies. A shard's master is the shard itself.
        self._copies = {p: m for p, m in self.masters.items() if m is not p and not weights.sharded}
        self._algorithm = make_algorithm(
            config, list(self.masters.values()), weights.policy.plan.fused_optimizer
        )

    @property
    def learning_rate(self) -> float:
        """That of the next update."""
        return learning_rate(self._config, self.updates, self._total_updates)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Within this, backward passes add up their gradients in fp32, from zero."""
        self.clear()
        with ExitStack() as hooks:
            for parameter, master in self._copies.items():
                hook = partial(_move_gradient, master=master)
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield

    def gradient_norm(self, loss_scale: float = 1.0) -> Tensor:
        """Add up all processes' gradients, divide them by `loss_scale`, and return the norm."""
        norm = self._weights.gradient_norm(self.masters)
        if loss_scale != 1:
            torch._foreach_div_(filled_gradients(self.masters), loss_scale)
        return norm / loss_scale

    def reserve(self) -> None:
        """Run out of memory now rather than in the middle of `step`. Unless it is fused, an update
        makes a few copies of one tensor at a time. Split masters are joined a bucket at a time."""
        largest = max(self.masters.values(), key=Tensor.numel)
        values = 0 if self._algorithm.defaults.get("fused") else 3 * largest.numel()
        values += max((sum(map(Tensor.numel, each)) for each in self._buckets()), default=0)
        with out_of_memory_explained("for the optimizer's update", self._less_state()):
            largest.new_empty(values)

    @torch.no_grad()
    def step(self, gradient_norm: Tensor) -> None:
        if 0 < self._config.max_grad_norm < gradient_norm:
            nn.utils.clip_grads_with_norm_(
                self.masters.values(), self._config.max_grad_norm, gradient_norm
            )
        for group in self._algorithm.param_groups:
            group["lr"] = self.learning_rate
        before = self._versions()
        try:
            with out_of_memory_explained("for the optimizer's state", self._less_state()):
                self._step([each for each in self.masters.values() if each not in self._split])
                for bucket in self._buckets():
                    with self._opened(bucket):
                        self._step(bucket)
        except BaseException:
            self.is_torn = self._versions() != before
            raise
        self.updates += 1
        self._copy_masters()

    def values(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.value(name)) for name in self.named)

    def value(self, name: str) -> Tensor:
        """An fp32 master. A split one is joined as it is read."""
        master = self.named[name]
        return self._split[master].joined() if master in self._split else master

    @torch.no_grad()
    def load_values(self, values: Iterable[tuple[str, Tensor]]) -> None:
        for name, value in values:
            with self._opened([master := self.named[name]]):
                master.copy_(value)
        self._copy_masters()

    def clear(self) -> None:
        """Free the gradients, so that sampling can use their memory."""
        for parameter, master in self.masters.items():
            parameter.grad = master.grad = None

    def state_dict(self) -> dict[str, Any]:
        """What is not among `slots`."""
        numbers = {name: v for name, v in self._entries() if not isinstance(v, Tensor)}
        return {"name": self._config.name, "updates": self.updates, "numbers": numbers}

    def slots(self) -> Iterator[tuple[str, Tensor]]:
        """Its tensors, each named `<parameter>/<slot>`."""
        return ((name, value) for name, value in self._entries() if isinstance(value, Tensor))

    def load_state_dict(self, state: dict[str, Any], slots: Iterable[tuple[str, Tensor]]) -> None:
        self.updates = state["updates"]
        for key, value in chain(state["numbers"].items(), slots):
            name, _, slot = key.rpartition("/")
            master = self.named[name]
            kept = value.to(master.device, copy=True) if isinstance(value, Tensor) else value
            self._algorithm.state[master][slot] = kept

    def _copy_masters(self) -> None:
        if whole := {p: m for p, m in self._copies.items() if m not in self._split}:
            torch._foreach_copy_(list(whole), list(whole.values()))

    def _buckets(self) -> Iterator[list[Tensor]]:
        """Of split masters."""
        size = CPU_BUCKET if self._weights.device.type == "cpu" else GPU_BUCKET
        return buckets(list(self._split), size)

    @contextmanager
    def _opened(self, masters: Sequence[Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            for split in filter(None, map(self._split.get, masters)):
                split.open()
                stack.callback(split.close)
            yield

    def _step(self, masters: Sequence[Tensor]) -> None:
        """Move these alone."""
        groups, chosen = self._algorithm.param_groups, set(masters)
        every = [group["params"] for group in groups]
        try:
            for group in groups:
                group["params"] = [each for each in group["params"] if each in chosen]
            self._algorithm.step()
        finally:
            for group, own in zip(groups, every, strict=True):
                group["params"] = own

    def _less_state(self) -> str:
        weights, is_adamw = self._weights, self._config.name == "adamw"
        return either(
            is_adamw
            and not weights.sharded
            and 'resume on several devices with distributed.strategy = "fsdp"',
            weights.sharded and "resume on more devices",
            "start a new run with "
            + ("a lower lora.rank" if weights.network.adapted else "lora = true")
            + ' or with optimizer.name = "adamw_8bit"' * (is_adamw and not weights.sharded),
        )

    def _versions(self) -> list[Any]:
        """What changes with any write to a master or to the state."""
        values = chain(self.masters.values(), (value for _, value in self._entries()))
        return [each._version if isinstance(each, Tensor) else each for each in values]

    def _entries(self) -> Iterator[tuple[str, Any]]:
        for name, master in self.named.items():
            for slot, value in sorted(self._algorithm.state.get(master, {}).items()):
                yield f"{name}/{slot}", value


def _move_gradient(parameter: Tensor, master: Tensor) -> None:
    assert parameter.grad is not None
    grad, parameter.grad = parameter.grad, None
    if master.grad is None:
        master.grad = grad.float()
    elif grad.is_cpu and grad.ndim > 1:
        # A CPU first makes an fp32 copy of what it adds. That of a piece stays in the cache.
        rows = max(1, _VALUES_AT_ONCE // grad[0].numel())
        for total, piece in zip(master.grad.split(rows), grad.split(rows), strict=True):
            total.add_(piece)
    else:
        master.grad.add_(grad)
