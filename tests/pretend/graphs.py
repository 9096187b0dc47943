"""A stand-in for `torch.cuda.CUDAGraph`. As in a real one, a capture computes nothing, and a replay
runs the same operators on the same memory, with every Python value as it was."""

import torch

from tests.pretend.device import tensors_in
from tests.pretend.flash import require


class Graph:
    def __init__(self, gpu):
        self._gpu, self._calls, self._overwritten, self.is_spoilt = gpu, [], [], False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        require(self._gpu.stream != "default", "CUDA graphs must be captured on a side stream")
        require(not self._gpu.capturing and not self._calls, "a capture is under way, or done")
        self._gpu.capturing = self

    def before(self, operator, args, kwargs):
        for number, argument in enumerate(operator._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                value = args[number] if number < len(args) else kwargs[argument.name]
                self._overwritten += [(each, each.clone()) for each in tensors_in(value)]

    def after(self, operator, args, kwargs, result, made):
        if made or operator._schema.is_mutable:
            places = [
                n for n, each in enumerate(tensors_in(result)) if any(each is t for t in made)
            ]
            self._calls.append((operator, args, kwargs, dict(zip(places, made, strict=True))))

    def capture_end(self):
        gpu, self._gpu.capturing = self._gpu, None
        with gpu.suspended():
            for tensor, values in reversed(self._overwritten):
                tensor.copy_(values)
        self._overwritten.clear()
        require(not self.is_spoilt, "CUDA error: operation failed due to an error during capture")
        gpu.captures += 1

    def replay(self):
        gpu = self._gpu
        gpu.replays += 1
        gpu.launches["graph"] += 1
        with gpu.suspended(), torch.inference_mode():
            for operator, args, kwargs, made in self._calls:
                results = tensors_in(gpu.run(operator, args, kwargs))
                for place, tensor in made.items():
                    tensor.copy_(results[place])
