"""Seconds from the command to the short workload's first sampled token, with the model cached."""

import argparse
import compileall
import runpy
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path
from statistics import median
from typing import Any

import tomli_w

from benchmarks.processes import in_fresh_process
from benchmarks.setups import TRL_SETTINGS
from benchmarks.workloads import WORKLOADS, add_inputs, prompt_rows, read_gsm8k

SHORT = WORKLOADS["short"]


def first_token(trainer: str, model: str, rows: list[dict[str, Any]], dtype: str) -> float:
    """The time of day at which the model first gives logits for all of a step's completions."""
    import torch

    moments = []

    def watch(_module: Any, _inputs: Any, output: Any) -> None:
        if len(getattr(output, "logits", ())) == SHORT.prompts * SHORT.group_size:
            moments.append(time.time())
            raise KeyboardInterrupt

    torch.nn.modules.module.register_module_forward_hook(watch)
    with tempfile.TemporaryDirectory() as folder:
        try:
            if trainer == "trl":
                from benchmarks.run_trl import run

                run(model, rows, SHORT, f"{folder}/run", dtype, **TRL_SETTINGS["short"])
            else:
                from benchmarks.run_umbel import settings

                config = Path(folder, "config.toml")
                config.write_text(
                    tomli_w.dumps(settings(model, rows, SHORT, f"{folder}/run", dtype))
                )
                sys.argv = ["umbel", "train", str(config)]
                runpy.run_module("umbel", run_name="__main__")
        except (KeyboardInterrupt, SystemExit):
            if not moments:
                raise
    return moments[0]


def main() -> None:
    from umbel.model.hardware import choose_device, choose_dtype, dtype_name

    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    options = add_inputs(parser).parse_args()
    rows = prompt_rows(SHORT, read_gsm8k(Path(options.data)), 1)
    dtype = dtype_name(choose_dtype(options.dtype, choose_device("auto")))
    compileall.compile_dir(str(files("umbel")), quiet=1)  # as pip does, and did for TRL
    seconds: dict[str, list[float]] = {"umbel": [], "trl": []}
    for trainer in [*seconds] * options.steps:
        start = time.time()
        end = in_fresh_process(first_token, trainer, options.model, rows, dtype, peer=trainer)
        seconds[trainer].append(end - start)
    for trainer, found in seconds.items():
        print(f"{trainer}: {median(found):.1f} s, the median of {[round(s, 1) for s in found]}")


if __name__ == "__main__":
    main()
