"""Show that a recipe learns: a short warm start, then GRPO, on a version that fits a CPU.

The recipe's prompt, rewards and adapter are its own. The model, the data and the sizes are not.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import NamedTuple

from benchmarks import easy_tasks
from benchmarks.easy_tasks import Row
from umbel.monitoring.intervals import change, estimate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HELD_OUT, _ROWS = 128, 600


class Version(NamedTuple):
    make: Callable[[Random], Row] | None  # or real rows
    max_tokens: int
    warm_steps: int  # of 8 examples
    steps: int  # of 8 prompts x 8
    rate: float = 3e-4


VERSIONS = {
    "code": Version(easy_tasks.function, 32, 6, 20),
    "custom": Version(easy_tasks.fact, 12, 0, 30, 1e-5),
    "grammar": Version(None, 48, 12, 25),
    "gsm8k": Version(easy_tasks.story, 24, 8, 30),
    "json": Version(easy_tasks.record, 40, 4, 20),
    "math": Version(easy_tasks.equation, 24, 8, 30),
    "yara": Version(easy_tasks.rule, 56, 5, 15),
}


def _rows(version: Version, jfleg: Path) -> list[Row]:
    if version.make:
        return easy_tasks.distinct_rows(version.make, _ROWS)
    rows = [json.loads(line) for line in jfleg.read_text().splitlines()]
    short = [row | {"target": row["targets"][0]} for row in rows if len(row["source"]) < 130]
    return Random(0).sample(short, len(short))


def _umbel(folder: Path, *arguments: str) -> None:
    with (folder / "log.txt").open("a") as log:
        command = [sys.executable, "-m", "umbel", *arguments]
        subprocess.run(command, cwd=folder, stdout=log, stderr=log, check=True)


def _show_gains(run: Path) -> None:
    """The first evaluation, the last, and their paired difference, with 95% intervals."""
    lines = map(json.loads, (run / "completions.jsonl").read_text().splitlines())
    held_out = [line["measures"] for line in lines if line["split"] == "eval"]
    for name in ("reward", "greedy"):
        by_prompt = [each[name] for each in held_out]
        before, after = by_prompt[:_HELD_OUT], by_prompt[-_HELD_OUT:]
        found = estimate(before), estimate(after), change(before, after)
        shown = ["{:.2f} [{:.2f}, {:.2f}]".format(*each) for each in found]
        print(f"  {run.name}, {name}: from {shown[0]} to {shown[1]}, a gain of {shown[2]}")


def prove(name: str, folder: Path, jfleg: Path, overrides: list[str]) -> None:
    version, start = VERSIONS[name], time.perf_counter()
    folder.mkdir(parents=True)
    rows = _rows(version, jfleg)
    for split, kept in (("eval", rows[:_HELD_OUT]), ("train", rows[_HELD_OUT:])):
        (folder / f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in kept))
    _umbel(folder, "init", name)
    shared = [
        *("train", f"{name}.toml", "data.train=train.jsonl", "data.eval=eval.jsonl"),
        *("sampling.prompts=8", f"sampling.max_tokens={version.max_tokens}"),
        *("evaluation.samples=2", "evaluation.every=0"),
    ]
    stages = {}
    if version.warm_steps:
        stages["warm"] = [
            *("objective.algorithm=sft", "data.target={target}", f"steps={version.warm_steps}"),
            "optimizer.learning_rate=1e-3",
        ]
    stages["grpo"] = [
        f"steps={version.steps}",
        f"optimizer.learning_rate={version.rate}",
        *overrides,
    ]
    model = MODEL
    for stage, keys in stages.items():
        _umbel(folder, *shared, f"model={model}", f"output={stage}", *keys)
        model = stage
    minutes = (time.perf_counter() - start) / 60
    print(f"{name}: {minutes:.0f} minutes")
    for stage in stages:
        _show_gains(folder / stage)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=VERSIONS)
    parser.add_argument("overrides", nargs="*", help="KEY=VALUE for the GRPO stage")
    parser.add_argument("--folder", type=Path, help="a new one, for the data and the runs")
    parser.add_argument("--jfleg", type=Path, default="../shared/data/jfleg/dev.jsonl")
    given = parser.parse_args()
    folder = given.folder or Path("runs", f"recipe-{given.recipe}")
    prove(given.recipe, folder, given.jfleg, given.overrides)


if __name__ == "__main__":
    main()
