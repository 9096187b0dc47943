"""Compile the kernels with the machine's C compiler, and keep the result for later runs."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

_SOURCES = Path(__file__).parent
_OPTIONS = ["-std=gnu11", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC"]
_AVX2 = ["-mavx2", "-mfma"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
_MOST_SECONDS = 120


class Unavailable(Exception):
    """There are no kernels here. The message says why."""


def instruction_sets() -> list[list[str]]:
    """The compiler's options for each that torch may use here, the best first."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return []
    capability = torch.backends.cpu.get_cpu_capability()  # it obeys ATEN_CPU_CAPABILITY
    if capability != "AVX512":
        return [_AVX2] if capability == "AVX2" else []
    has_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return [*([[*_AVX512, "-mavx512bf16"]] if has_bf16 else []), _AVX512, _AVX2]


def built(dtype: torch.dtype, instructions: list[str]) -> ctypes.CDLL:
    options = [*_OPTIONS, *instructions, "-DBFLOAT16"]
    if dtype != torch.bfloat16:  # gcc before 10 does not know those instructions
        options = [each for each in options if each not in ("-DBFLOAT16", "-mavx512bf16")]
    digest = hashlib.sha256(repr((options, platform.libc_ver())).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    name, cache = f"kernels-{digest.hexdigest()[:16]}.so", _cache()
    if cache and (library := _loaded(cache / name)):
        return library
    try:
        with tempfile.TemporaryDirectory() as folder:
            _compile(options, fresh := Path(folder, name))
            if cache:
                with suppress(OSError):  # a read-only or full home costs each run the compiling
                    _keep(fresh, cache / name)
            return (cache and _loaded(cache / name)) or ctypes.CDLL(str(fresh))
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"they could not be built: {error}") from None


def _cache() -> Path | None:
    """Never a relative path: code from the working directory is not to be loaded."""
    if (chosen := Path(os.environ.get("XDG_CACHE_HOME", ""))).is_absolute():
        return chosen / "umbel"
    with suppress(RuntimeError):  # the user has no home
        if Path.home().is_absolute():
            return Path.home() / ".cache" / "umbel"
    return None


def _loaded(path: Path) -> ctypes.CDLL | None:
    with suppress(OSError):
        return ctypes.CDLL(str(path))
    return None


def _compile(options: list[str], target: Path) -> None:
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if not shutil.which(compiler[0]):
        raise Unavailable(f"there is no C compiler `{compiler[0]}` (install gcc, or set CC)")
    sources = sorted(map(str, _SOURCES.glob("*.c")))
    command = [*compiler, *options, *sources, "-lm", "-o", str(target)]
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=_MOST_SECONDS
    )
    if done.returncode:
        errors = (line for line in done.stderr.splitlines() if "error" in line)
        raise Unavailable(f"`{compiler[0]}` failed: {next(errors, f'status {done.returncode}')}")


def _keep(fresh: Path, kept: Path) -> None:
    """Whole or not at all: other processes may be loading it, and a torn one would crash them."""
    kept.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
        with (partial := Path(folder, kept.name)).open("wb") as file:
            file.write(fresh.read_bytes())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(kept)
