"""FSDP2: each process holds a slice of every weight, in fp32 if it trains.

The model that was loaded stays as a shell. It is filled from the shards to sample or to be saved.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from umbel.distributed.replicas import Replicas, filled_gradients
from umbel.distributed.world import Result, World
from umbel.errors import InputError
from umbel.model.network import Network
from umbel.model.packing import MicroBatch, Sample, as_rows
from umbel.model.policy import Policy
from umbel.model.towers import tower_parameters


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
            distributed.broadcast(held := parameter.data.to(device), 0)
            parameter.data.copy_(held)
        shell = _meta_copy(network)
        self.policy = Policy(shell.model, policy.plan, policy.temperature, policy.tower)
        # A tree's and a mask's dtypes are not FSDP's to change.
        precision = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        mesh = init_device_mesh(device.type, (world.size,))
        for module in (*reversed(self.policy.layers), self.policy):  # inner ones first
            for each in module.parameters():
                if each.requires_grad and not isinstance(each, DTensor):
                    each.data = each.data.float()
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        self.trained = shell.trained()
        self._sharded: dict[str, Any] = dict(shell.model.named_parameters())
        self._shell = dict(network.model.named_parameters())
        # Processes have different images, so each keeps the whole tower, which is frozen.
        self._kept = {*tower_parameters(network.model).values()} if keeps_tower else set()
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
        gradients = [gradient for gradient in filled_gradients(masters) if gradient.numel()]
        squares = nn.utils.get_total_norm(gradients).square().to(self.device)
        distributed.all_reduce(squares)
        return squares.sqrt()

    def whole(self, name: str, values: Tensor) -> Tensor:
        if values.ndim == 0:  # a count of steps
            return values
        like: Any = self.trained[name]
        layout = {"shape": like.shape, "stride": like.stride()}
        return DTensor.from_local(values, like.device_mesh, like.placements, **layout).full_tensor()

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
        for parameter in self._shell.values() if not self._is_users else ():
            if parameter not in self._kept:
                parameter.data = parameter.data.new_empty(0)
        self._is_filled = False
        self._guard()

    def _guard(self) -> None:
        """Empty or stale weights must not be run or saved."""
        self._guards.close()
        for module in self.network.model.modules() if not self._is_filled else ():
            if not self._kept.issuperset(module.parameters(recurse=False)):
                self._guards.enter_context(module.register_forward_pre_hook(_refuse))
                self._guards.enter_context(module.register_state_dict_pre_hook(_refuse))

    @contextmanager
    def for_saving(self, masters: Mapping[Tensor, Tensor]) -> Iterator[Callable[[Tensor], Tensor]]:
        if self._is_users:
            self.for_sampling()
        held = {}
        with torch.no_grad():
            for name, parameter in self._shell.items():
                if parameter.requires_grad or not self.network.adapted:
                    shard = self._sharded[name]
                    whole = (shard if masters else shard.to(parameter.dtype)).full_tensor()
                    held[parameter] = whole.cpu() if self.world.is_main else parameter
        self._guards.close()
        try:
            yield lambda tensor: held.get(tensor, tensor)
        finally:
            self._guard()


def _refuse(*_: Any) -> None:
    raise InputError(
        'distributed.strategy: under "fsdp" the model\'s weights are in shards just now, so a '
        "listener, callback or reward cannot run or save it. Ask for a checkpoint instead, or use "
        '"data_parallel".'
    )


def _meta_copy(network: Network) -> Network:
    """Other modules and parameters over the same memory, which sharding then lets go of."""
    loaded = network.adapted or network.model
    memo = {id(p): nn.Parameter(p.data, p.requires_grad) for p in loaded.parameters()}
    shell = copy.deepcopy(loaded, memo)
    for module in shell.modules():
        vars(module).pop("forward", None)  # those of `computing` would call the first model
    return Network(shell)


def _filler() -> MicroBatch:
    micro_batch = as_rows([Sample(0, 0, (0,), (0,))])
    micro_batch.samples = ()
    return micro_batch
