"""Choose the device and the compute dtype."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from umbel.errors import InputError

_TORCH_BUILDS = (13, 0), (12, 8), (12, 6), (11, 8)  # the CUDA versions that torch has wheels for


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
    raise InputError(
        f"device: torch finds no {name} here. {unseen_gpu() or f'Use auto, or one of {found}.'}"
    )


def unseen_gpu() -> str | None:
    """What to tell someone whose machine has an NVIDIA GPU that torch cannot use."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")  # on purpose
    if hidden or torch.cuda.is_available() or not (program := shutil.which("nvidia-smi")):
        return None
    try:
        said = subprocess.check_output([program], text=True, errors="replace", timeout=20)
    except (OSError, subprocess.SubprocessError):  # the program without a GPU, as in an image
        return None
    seen = f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it."
    driver = re.search(r"CUDA (?:UMD )?Version: *(\d+)\.(\d+)", said)
    newest = (int(driver[1]), int(driver[2])) if driver else _TORCH_BUILDS[0]
    # A driver runs every build of its own major version.
    builds = [each for each in _TORCH_BUILDS if each[0] == min(newest[0], _TORCH_BUILDS[0][0])]
    if not builds:
        return f"{seen} Update its driver."
    build = "cu{}{}".format(*next((each for each in builds if each <= newest), builds[-1]))
    return (
        f"{seen} Check CUDA_VISIBLE_DEVICES, or install a build for its driver: pip install "
        f"--force-reinstall torch --index-url https://download.pytorch.org/whl/{build}"
    )


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if has_native_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if has_tensor_cores(device, torch.float16) else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether it is a CUDA device that has them for `dtype`."""
    since = {torch.float16: 7, torch.bfloat16: 8}
    is_cuda = device.type == "cuda" and dtype in since
    return is_cuda and torch.cuda.get_device_capability(device)[0] >= since[dtype]


def has_native_bfloat16(device: torch.device) -> bool:
    """Whether bf16 runs on instructions made for it. Emulated, it is slower than fp32."""
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    if device.type != "cpu" or not onednn_enabled():
        return has_tensor_cores(device, torch.bfloat16)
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


def synchronize(device: torch.device) -> None:
    """Wait for the work that the device has queued."""
    torch.zeros(1, device=device).item()
