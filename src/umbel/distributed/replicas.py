"""Where the trained weights are. Here every process holds them all; `shards.py` splits them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, distributed

from umbel.distributed.world import Result, World
from umbel.model.network import Network
from umbel.model.packing import MicroBatch
from umbel.model.policy import Policy
from umbel.model.saving import Stored

_BUCKET_VALUES = 2**24


class Replicas:
    sharded = False

    def __init__(self, world: World, network: Network, policy: Policy) -> None:
        self.world, self.network, self.policy = world, network, policy
        self.trained = network.trained()
        self.device, self.dtype = network.model.device, network.model.dtype
        for parameter in self.trained.values() if world.size > 1 else ():
            distributed.broadcast(parameter.data, 0)  # a user's adapter may be drawn anew in each

    def master(self, parameter: Tensor) -> Tensor:
        """What the optimizer moves. An fp32 parameter is its own master. Others get a copy: in
        bf16, small updates round away."""
        return parameter if parameter.dtype == torch.float32 else parameter.detach().float()

    def compute(self, work: Callable[[], Result]) -> list[Result]:
        """Every process's result of `work`, which runs the policy."""
        return self.world.together(work)

    def in_step(self, micro_batches: Sequence[MicroBatch]) -> Iterator[MicroBatch]:
        """`micro_batches`, with whatever else must pass through the policy between them."""
        return iter(micro_batches)

    def gradient_norm(self, masters: Mapping[Tensor, Tensor]) -> Tensor:
        """Leave the sum of all processes' gradients on the masters, and return its norm."""
        gradients = filled_gradients(masters)
        for bucket in buckets(gradients, _BUCKET_VALUES) if self.world.size > 1 else ():
            distributed.all_reduce(flat := torch.cat([each.flatten() for each in bucket]))
            for each, part in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
                each.copy_(part.view_as(each))
        return torch.nn.utils.get_total_norm(gradients)

    def whole(self, name: str, values: Tensor) -> Tensor:
        """All of what this process holds `values` of, for the parameter `name`."""
        return values

    def part(self, name: str, values: Tensor) -> Tensor:
        """The reverse."""
        return values

    def for_sampling(self) -> None:
        """Have `network` hold today's weights, until `for_training`."""

    def for_training(self) -> None: ...

    def for_listeners(self) -> None:
        """The same as `for_sampling`, where that costs nothing more. All processes call it."""

    @contextmanager
    def read_by_all(self) -> Iterator[Stored]:
        """Gives a function from a tensor of `network` to its values. All processes must ask for the
        same ones in the same order."""
        yield lambda tensor: tensor

    def read_on_main(
        self, work: Callable[[Stored], Result], master: Callable[[str], Tensor] | None = None
    ) -> Result:
        """All processes call it, and rank 0 does `work`, such as saving `network`. That is given a
        function from a tensor of `network` to its values. `master` gives a trained one's by name,
        if those are wanted in fp32."""
        names = {parameter: name for name, parameter in self.trained.items()}

        def stored(tensor: Tensor) -> Tensor:
            return master(names[tensor]) if master and tensor in names else tensor

        return self.world.on_main(lambda: work(stored))


def filled_gradients(masters: Mapping[Tensor, Tensor]) -> list[Tensor]:
    gradients = []
    for master in masters.values():
        if master.grad is None:  # skipped rows still decay the moments, as if computed
            master.grad = torch.zeros_like(master)
        gradients.append(master.grad)
    return gradients


def buckets(tensors: Sequence[Tensor], most_values: int) -> Iterator[list[Tensor]]:
    """In order. A tensor of more values is alone in one."""
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.numel() > most_values:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    if bucket:
        yield bucket
