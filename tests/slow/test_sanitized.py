"""The C kernels' tests again, under AddressSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from umbel.native.building import instruction_sets

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not instruction_sets(), reason="the kernels need Linux and x86 with AVX2")
def test_no_kernel_touches_memory_that_is_not_its_own(tmp_path):
    runtimes = (
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    variables = {
        "CC": "gcc -fsanitize=address",
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "XDG_CACHE_HOME": str(tmp_path),
    }
    tests = Path(__file__).parents[1] / "test_native.py"
    command = [sys.executable, "-m", "pytest", "--capture=no", tests, "-k", "fp32 or bf16"]
    subprocess.run(command, env=os.environ | variables, check=True)
    built = list(tmp_path.glob("umbel/*.so"))
    assert built
    assert all(b"__asan_report" in each.read_bytes() for each in built)
