"""One process against several, of one thread each, on the short workload."""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import tomli_w

import umbel
from benchmarks.run_umbel import settings
from benchmarks.workloads import WORKLOADS, add_inputs, prompt_rows, read_gsm8k, save_model, timed


def step_seconds(config: Path, processes: int, strategy: str) -> list[float]:
    output = config.with_name(f"{processes}-{strategy}")
    launcher = (
        f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {processes}"
    )
    keys = f"output={output}", f"distributed.strategy={strategy}"
    subprocess.run(
        [sys.executable, *launcher.split(), "-m", "umbel", "train", config, *keys],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        check=True,
    )
    steps = timed(umbel.Run(output).metrics)
    return [
        fmean(s[key] for s in steps) for key in ("seconds", "sampling_seconds", "update_seconds")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    strategies = ["data_parallel", "fsdp"]
    parser.add_argument("--strategies", nargs="+", choices=strategies, default=strategies)
    parser.add_argument("--max-tokens", type=int, default=128)
    options = add_inputs(parser).parse_args()
    workload = replace(
        WORKLOADS["short"], prompts=2 * options.processes, max_tokens=options.max_tokens
    )
    with tempfile.TemporaryDirectory() as folder:
        save_model(options.model, Path(folder, "model"))
        rows = prompt_rows(workload, read_gsm8k(Path(options.data)), options.steps)
        config = Path(folder, "config.toml")
        config.write_text(
            tomli_w.dumps(settings(f"{folder}/model", rows, workload, "", options.dtype))
        )
        alone = None
        several = [(options.processes, strategy) for strategy in options.strategies]
        for processes, strategy in [(1, "data_parallel"), *several]:
            step, sampling, update = step_seconds(config, processes, strategy)
            alone = alone or step
            print(
                f"{processes} x {strategy}: {step:.1f} s a step ({sampling:.1f} sampling, "
                f"{update:.1f} update), {alone / step:.2f} times as fast as one",
                flush=True,
            )


if __name__ == "__main__":
    main()
