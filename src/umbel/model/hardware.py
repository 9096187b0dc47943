"""Choose the device and the compute dtype."""

import gc
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from umbel.errors import InputError

_CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def choose_device(name: str) -> torch.device:
    present = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if name == "auto":
        return present or torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    count = torch.accelerator.device_count() if present else 0
    if present and kind == present.type and int(index or 0) < count:
        return torch.device(name)
    found = ["cpu", *(f"{present.type}:{n}" for n in range(count) if present)]
    raise InputError(f"device: torch finds no {name} here. Use auto, or one of {found}.")


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.bfloat16 if has_native_bfloat16(device) else torch.float32
    return getattr(torch, name)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_native_bfloat16(device: torch.device) -> bool:
    """Whether bf16 runs on instructions made for it. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu" or not onednn_enabled():
        return False
    try:
        # oneDNN obeys ONEDNN_MAX_CPU_ISA, but also says yes where it emulates on plain AVX-512.
        return torch.ops.mkldnn._is_mkldnn_bf16_supported() and (
            torch.cpu._is_avx512_bf16_supported() or has_amx()
        )
    except (AttributeError, RuntimeError):
        return False


def has_amx() -> bool:
    return getattr(torch.cpu, "_is_amx_tile_supported", bool)()


@cache
def is_intel() -> bool:
    """Whether the processor is. Only Linux is asked."""
    with suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        return "GenuineIntel" in lines.read(256)
    return False


def onednn_enabled() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    # Less our own use: the container's count would include its reclaimable file cache.
    return min(psutil.virtual_memory().available, total_bytes() - held_bytes(device))


def total_bytes() -> int:
    """The machine's main memory, or a container's share of it."""
    total = psutil.virtual_memory().total
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            total = min(total, int(file.read_text()))
    return total


def held_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    return psutil.Process().memory_info().rss


def peak_bytes(device: torch.device) -> int:
    """The most that this process has held so far."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception of its own."""
    spelt_out = any(words in str(error) for words in ("can't allocate memory", "out of memory"))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or spelt_out


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
