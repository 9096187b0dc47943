"""What a weight transfer needs of CUDA, on a CPU: an IPC handle is a file, and NCCL is gloo."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.distributed import ProcessGroupGloo


def in_trainer(patch):
    from umbel.sampling.vllm import choosing, transfer

    patch.setattr(choosing, "has_cuda", lambda device: True)
    patch.setattr(transfer, "reduce_tensor", lambda tensor: (None, (handle(tensor), *[0] * 6)))
    in_any_process(patch)


def in_any_process(patch):
    patch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="one"))
    patch.setattr(torch.cuda, "device", lambda _: nullcontext())
    for name in ("synchronize", "ipc_collect", "current_stream"):
        patch.setattr(torch.cuda, name, lambda *_: None)


def in_vllms_modules(patch):
    from vllm.distributed.device_communicators import pynccl
    from vllm.distributed.weight_transfer import ipc_engine

    patch.setattr(pynccl, "PyNcclCommunicator", Communicator)
    patch.setattr(ipc_engine, "rebuild_cuda_tensor", opened)
    patch.setattr(torch.accelerator, "current_device_index", lambda: 0)


def handle(tensor):
    with tempfile.NamedTemporaryFile(dir=".", suffix=".handle", delete=False) as file:
        torch.save(tensor.clone(), file)
    return str(Path(file.name).absolute())


def opened(path, *_):
    tensor = torch.load(path)
    Path(path).unlink()
    return tensor


class Communicator:
    def __init__(self, group, device):
        self._gloo = ProcessGroupGloo(group.store, group.rank, group.world_size)

    def broadcast(self, tensor, src, stream):
        self._gloo.broadcast(tensor, src).wait()

    def destroy(self):
        pass
