"""Run umbel and TRL in turn, each in a fresh process, and print how they compare."""

import argparse
import math
import sys
import tempfile
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import AutoTokenizer

from benchmarks.limit import necessary_flops
from benchmarks.measure import measure
from benchmarks.processes import in_fresh_process
from benchmarks.setups import TRL_SETTINGS
from benchmarks.workloads import (
    WORKLOADS,
    Workload,
    add_inputs,
    ids_by_step,
    prompt_rows,
    read_gsm8k,
    save_model,
    timed,
)

ROW = "{:<8}{:>9}{:>10}{:>9}{:>15}{:>19}{:>9}{:>9}"
HEADINGS = "s/step", "sampling", "update", "prompt tokens", "completion tokens", "peak GB", "GFLOPS"
TIMES = "seconds", "sampling_seconds", "update_seconds"
TOKENS = "prompt_tokens", "completion_tokens"
SIZES = "prompts", "group_size", "max_tokens", "examples"  # of a workload, that options can change


def run(name: str, model: str, options: argparse.Namespace) -> None:
    sizes = {key: vars(options)[key] for key in SIZES if vars(options)[key] is not None}
    workload = replace(WORKLOADS[name], **sizes)
    save_model(options.model, Path(model), workload.endless)
    rows = prompt_rows(workload, read_gsm8k(Path(options.data)), options.steps)
    print(f"\n{name}\n{ROW.format('', *HEADINGS)}", flush=True)
    results = []
    for trainer in ("umbel",) if options.without_trl else ("umbel", "trl"):
        settings = TRL_SETTINGS[name] if trainer == "trl" else {}
        arguments = trainer, model, rows, asdict(workload), options.dtype, settings
        results.append(result := in_fresh_process(measure, *arguments, peer=trainer))
        show(trainer, result, workload)
    if not options.without_trl:
        compare(*results, workload)

    ours, steps = results[0], ids_by_step(rows, workload, AutoTokenizer.from_pretrained(model))
    flops = fmean(
        necessary_flops(model, workload, step, ours["completion_tokens"], ours["observed_tokens"])
        for step in timed(steps)
    )
    best = max(rate for result in results for rate in result["gflops"])
    print(
        f"umbel's share of the limit: {flops / 1e9 / best / ours['seconds']:.0%} "
        f"({flops / 1e12:.2f} TFLOP at {best:.0f} GFLOPS; {ours['hardware']})",
        flush=True,
    )


def show(trainer: str, result: dict[str, Any], workload: Workload) -> None:
    if result["flat_groups"] != workload.half_flat / 2:
        sys.exit(f"{trainer} met another share of zero-variance groups: the work differs.")
    cells = [f"{result[key]:.1f}" for key in TIMES] + [f"{result[key]:.0f}" for key in TOKENS]
    cells += [f"{result['peak_gigabytes']:.1f}", f"{fmean(result['gflops']):.0f}"]
    print(ROW.format(trainer, *cells), flush=True)


def compare(ours: dict[str, Any], theirs: dict[str, Any], workload: Workload) -> None:
    if any(ours[key] != theirs[key] for key in TOKENS[: 2 if workload.endless else 1]):
        sys.exit("The token counts differ, so the work was not equal.")
    # After a turn that happens to end with the template's closing token, umbel adds none.
    if not math.isclose(ours["observed_tokens"], theirs["observed_tokens"], rel_tol=0.005):
        sys.exit("The observations' lengths differ, so the work was not equal.")
    ratios = (theirs[key] / ours[key] for key in TIMES)
    print("TRL's time over umbel's: step {:.2f}, sampling {:.2f}, update {:.2f}".format(*ratios))
    memory = ours["peak_gigabytes"] / theirs["peak_gigabytes"]
    print(f"umbel's peak memory over TRL's: {memory:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--without-trl", action="store_true", help="time umbel alone")
    for size in SIZES:
        parser.add_argument(f"--{size.replace('_', '-')}", type=int, help="instead of a workload's")
    options = add_inputs(parser).parse_args()
    libraries = ("torch", "transformers") + (() if options.without_trl else ("trl",))
    print(options.model, *(f"{name} {version(name)}" for name in libraries))
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            run(name, folder, options)


if __name__ == "__main__":
    main()
