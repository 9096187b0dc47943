"""The kernels for a dtype, where they can be had, and the way to call one."""

import ctypes
import os
import struct
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from umbel.native.building import Unavailable, built, instruction_sets

_DTYPES = torch.float32, torch.bfloat16


class Library:
    def __init__(self, dtype: torch.dtype, instructions: list[str]) -> None:
        self.dtype = dtype
        try:
            # torch's own threads. A second pool would fight them for the cores.
            torch_cpu = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
            self._parallel = ctypes.cast(torch_cpu.GOMP_parallel, ctypes.c_void_p).value
        except (OSError, AttributeError):
            raise Unavailable("this build of torch does not use OpenMP") from None
        self._kernels = built(dtype, instructions)
        self.tile = ctypes.c_long.in_dll(self._kernels, "tile_width").value

    def run(self, kernel: str, number: float, *fields: int) -> None:
        """`fields` are those of the kernel's struct after its `Call`. The caller keeps alive the
        tensors whose addresses are among them."""
        call = self._parallel, torch.get_num_threads(), number
        getattr(self._kernels, kernel)(struct.pack(f"Pqd{len(fields)}q", *call, *fields))

    def dense(self, tensor: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """`tensor` as a kernel can read it. C checks nothing, so this does."""
        dtype = dtype or self.dtype
        is_held = tensor.is_cpu and (tensor.data_ptr() or 0 in shape)  # a sharded one is not
        if not is_held or tensor.shape != shape or tensor.dtype != dtype:
            raise ValueError(f"a kernel needs {dtype} values in main memory, shaped {shape}")
        return tensor.contiguous()


def library_for(tensor: Tensor) -> Library | None:
    found = _loaded(tensor.dtype) if tensor.is_cpu else None
    return found if isinstance(found, Library) else None


def why_none(dtype: torch.dtype) -> str | None:
    """Why a CPU has no kernels for `dtype`, if so."""
    if os.environ.get("UMBEL_KERNELS") == "0":
        return "UMBEL_KERNELS is 0"
    found = _loaded(dtype)
    return found if isinstance(found, str) else None


@cache
def _loaded(dtype: torch.dtype) -> Library | str:
    """The kernels, or why there are none."""
    if dtype not in _DTYPES:
        return "they need float32 or bfloat16"
    if not (sets := instruction_sets()):
        return "they need Linux and an x86 processor with AVX2"
    try:
        return Library(dtype, sets[0])
    except Unavailable as error:
        return str(error)
