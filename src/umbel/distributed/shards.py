"""FSDP2: each process holds a slice of every weight, in fp32 if it trains.

The model that was loaded stays as a shell. It is filled from the shards to sample.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from umbel.distributed.replicas import Replicas, filled_gradients
from umbel.distributed.world import Result, World
from umbel.errors import InputError
from umbel.model.lazy import LazyTensor, values_of
from umbel.model.network import Network
from umbel.model.packing import MicroBatch, Sample, as_rows
from umbel.model.policy import Policy
from umbel.model.saving import Stored
from umbel.model.towers import tower_parameters
from umbel.system.allocator import return_memory


class Shards(Replicas):
    sharded = True

    def __init__(
        self,
        world: World,
        network: Network,
        policy: Policy,
        device: torch.device,
        is_users: bool,
        decodes: bool,
        stack: ExitStack,
        keeps_tower: bool = False,
    ) -> None:
        """A model that `is_users` is never emptied, so that it can be handed back. One that
        `decodes` is filled after every update anyway."""
        if getattr(network.model, "is_quantized", False):
            raise InputError('model: quantized weights cannot be sharded. Use "data_parallel".')
        self.world, self.network, self._is_users = world, network, is_users
        self.device, self.dtype = device, network.model.dtype
        for parameter in network.trained().values() if is_users or network.adapted else ():
            if not isinstance(parameter, LazyTensor):  # which is from the files, and not drawn
                distributed.broadcast(held := parameter.data.to(device), 0)
                parameter.data.copy_(held)
        twin = _copy_without_weights(network)
        self.policy = Policy(twin.model, policy.plan, policy.temperature, policy.tower)
        _shard(self.policy, world.size, device, self.dtype)
        self.trained = twin.trained()
        self._sharded: dict[str, Any] = dict(twin.model.named_parameters())
        self._shell = dict(network.model.named_parameters())
        # Processes have different images, so each keeps the whole tower, which is frozen.
        self._kept = {*tower_parameters(network.model).values()} if keeps_tower else set()
        for name, parameter in self._shell.items():
            own = self.part(name, parameter.data)
            self.master(self._sharded[name]).copy_(values_of(own))
            self._empty(parameter)
        self._is_filled, self._is_often_filled = True, is_users or decodes
        self._guards = stack.enter_context(ExitStack())
        self.for_training()

    def master(self, parameter: Any) -> Tensor:
        return parameter.to_local().detach()

    def compute(self, work: Callable[[], Result]) -> list[Result]:
        result = work()  # it waits for the others at every layer, so it cannot be left half way
        return self.world.together(lambda: result)

    def in_step(self, micro_batches: Sequence[MicroBatch]) -> Iterator[MicroBatch]:
        """Every pass gathers every layer, so all processes must make as many."""
        for number in range(max(self.world.together(lambda: len(micro_batches)))):
            self.world.together(lambda: None)  # a signal can end the update here
            yield micro_batches[number] if number < len(micro_batches) else _filler()

    def gradient_norm(self, masters: Mapping[Tensor, Tensor]) -> Tensor:
        for parameter, master in masters.items():
            if isinstance(parameter.grad, DTensor):
                master.grad = parameter.grad.to_local().mul_(self.world.size)  # FSDP averages
                parameter.grad = None
        if self.device.type == "cpu":
            return_memory()  # what the passes have freed of the layers that they gathered
        gradients = [gradient for gradient in filled_gradients(masters) if gradient.numel()]
        squares = nn.utils.get_total_norm(gradients).square().to(self.device)
        distributed.all_reduce(squares)
        return squares.sqrt()

    def whole(self, name: str, values: Tensor) -> Tensor:
        spread = self.as_distributed(name, values)
        return spread.full_tensor() if isinstance(spread, DTensor) else spread

    def as_distributed(self, name: str, values: Tensor) -> Tensor:
        """This process's `values` for the parameter `name`, with their place in the whole."""
        if values.ndim == 0:  # a count of steps
            return values
        like: Any = self.trained[name]
        layout = {"shape": like.shape, "stride": like.stride()}
        return DTensor.from_local(values, like.device_mesh, like.placements, **layout)

    def part(self, name: str, values: Tensor) -> Tensor:
        if values.ndim == 0:
            return values
        rows = -(-len(values) // self.world.size)
        return values[self.world.rank * rows : (self.world.rank + 1) * rows]

    @torch.no_grad()
    def for_sampling(self) -> None:
        for name, parameter in self._shell.items() if not self._is_filled else ():
            whole = self._sharded[name].to(parameter.dtype).full_tensor()
            parameter.data = whole.to(parameter.device)
        self._is_filled = True
        self._guards.close()

    def for_listeners(self) -> None:
        if self._is_often_filled:
            self.for_sampling()

    def for_training(self) -> None:
        for parameter in self._shell.values():
            self._empty(parameter)
        self._is_filled = False
        self._guard()

    def _empty(self, parameter: Tensor) -> None:
        if not self._is_users and parameter not in self._kept:
            parameter.data = parameter.data.new_empty(0)

    def _guard(self) -> None:
        """Empty or stale weights must not be run or saved."""
        self._guards.close()
        for module in self.network.model.modules() if not self._is_filled else ():
            if not self._kept.issuperset(module.parameters(recurse=False)):
                self._guards.enter_context(module.register_forward_pre_hook(_refuse))
                self._guards.enter_context(module.register_state_dict_pre_hook(_refuse))

    @contextmanager
    def read_by_all(self) -> Iterator[Stored]:
        with self._readable() as names:
            yield lambda tensor: self._gathered(names[tensor]) if tensor in names else tensor

    def read_on_main(
        self, work: Callable[[Stored], Result], master: Callable[[str], Tensor] | None = None
    ) -> Result:
        """A tensor is gathered when it is asked for."""

        def lead(ask: Callable[[str], Tensor]) -> Result:
            return work(lambda tensor: ask(names[tensor]) if tensor in names else tensor)

        if self._is_users:
            self.for_sampling()
        with self._readable() as names:
            return self.world.led_by_main(lead, partial(self._gathered, wide=bool(master)))

    @contextmanager
    def _readable(self) -> Iterator[dict[Tensor, str]]:
        """Gives the shell's parameters that can be gathered. The base of an adapter is never."""
        whole = not self.network.adapted
        self._guards.close()
        try:
            yield {each: name for name, each in self._shell.items() if whole or each.requires_grad}
        finally:
            self._guard()

    @torch.no_grad()
    def _gathered(self, name: str, wide: bool = False) -> Tensor:
        shard = self._sharded[name]
        return (shard if wide else shard.to(self._shell[name].dtype)).full_tensor()


def _refuse(*_: Any) -> None:
    raise InputError(
        'distributed.strategy: under "fsdp" the model\'s weights are in shards just now, so a '
        "listener, callback or reward cannot run or save it. Ask for a checkpoint instead, or use "
        '"data_parallel".'
    )


def _copy_without_weights(network: Network) -> Network:
    """Each of its parameters has the right shape, and one value."""
    loaded = network.adapted or network.model
    memo = {
        id(p): nn.Parameter(p.data.new_empty(()).expand(p.shape).detach(), p.requires_grad)
        for p in loaded.parameters()
    }
    twin = copy.deepcopy(loaded, memo)
    for module in twin.modules():
        vars(module).pop("forward", None)  # those of `computing` would call the first model
    return Network(twin)


def _shard(policy: Policy, processes: int, device: torch.device, dtype: torch.dtype) -> None:
    """The shards are left to be filled. Nothing whole is made on the way."""
    for each in policy.parameters():
        wide = torch.float32 if each.requires_grad else each.dtype
        shape = torch.empty(each.shape, dtype=wide, device="meta")
        torch.utils.swap_tensors(each, nn.Parameter(shape, each.requires_grad))
    buffers = dict(policy.named_buffers(remove_duplicate=False))
    # A tree's and a mask's dtypes are not FSDP's to change.
    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    mesh = init_device_mesh(device.type, (processes,))
    for module in (*reversed(policy.layers), policy):  # inner ones first
        fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
    policy.to_empty(device=device)
    for name, buffer in policy.named_buffers(remove_duplicate=False):
        buffer.copy_(buffers[name])


def _filler() -> MicroBatch:
    micro_batch = as_rows([Sample(0, 0, (0,), (0,))])
    micro_batch.samples = ()
    return micro_batch
