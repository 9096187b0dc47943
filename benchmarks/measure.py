"""Run one trainer on one workload in this process, and write what it measured as JSON."""

import json
import resource
import sys
import time
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.setups import TRL_SETTINGS
from benchmarks.workloads import WORKLOADS, prompt_rows, read_gsm8k
from umbel.model.hardware import choose_device, choose_dtype, dtype_name


def product_gflops(device: torch.device, dtype: torch.dtype) -> float:
    """The machine's rate on a large matrix product just now. On a shared machine it drifts."""
    left, right, out = (torch.randn(1024, 1024, device=device, dtype=dtype) for _ in range(3))
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < 2:
        torch.mm(left, right.T, out=out)[0, 0].item()
        count += 1
    return count * 2 * 1024**3 / (time.perf_counter() - start) / 1e9


def peak_gigabytes() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main(trainer: str, name: str, model: str, data: str, steps: str, dtype: str, out: str) -> None:
    workload, device = WORKLOADS[name], choose_device("auto")
    chosen = choose_dtype(dtype, device)
    rows = prompt_rows(workload, read_gsm8k(Path(data)), int(steps))
    settings = TRL_SETTINGS[name] if trainer == "trl" else {}
    run = import_module(f"benchmarks.run_{trainer}").run
    before = product_gflops(device, chosen)
    records = run(model, rows, workload, f"{out}.run", dtype_name(chosen), **settings)
    result = {
        "steps": records,
        "peak_gigabytes": peak_gigabytes(),
        "gflops": (before + product_gflops(device, chosen)) / 2,
        "hardware": f"{dtype_name(chosen)} on {device}, {torch.get_num_threads()} threads",
    }
    Path(out).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
