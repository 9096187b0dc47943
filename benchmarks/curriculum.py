"""Held-out reward against sampled tokens, with and without the curriculum.

Half of the training rows are word problems that the model can learn, and half are far too hard, as
in a data set that was made for a larger model. The held-out rows are all of the first kind.
"""

import argparse
from itertools import accumulate
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import umbel
from benchmarks import easy_tasks
from benchmarks.recipes import MODEL

_ROWS, _HELD_OUT, _STEPS, _EVERY = 96, 96, 60, 12


def _settings() -> dict[str, Any]:
    rows = easy_tasks.distinct_rows(easy_tasks.story, _HELD_OUT + _ROWS // 2)
    draw = Random(0)
    hard = [easy_tasks.hard_story(draw) for _ in range(_ROWS // 2)]
    return {
        "data": {
            "train": rows[_HELD_OUT:] + hard,
            "eval": rows[:_HELD_OUT],
            "prompt": "{question}",
        },
        "rewards": ["number"],
        "sampling": {"prompts": 8, "group_size": 8, "max_tokens": 24},
        "evaluation": {"samples": 2, "greedy": False, "every": _EVERY},
        "checkpoint": {"keep": 0},
    }


def _warm_start(path: Path) -> None:
    rows = easy_tasks.distinct_rows(easy_tasks.story, 600)[-64:]
    umbel.train(
        model=MODEL,
        output=path,
        data={"train": rows, "prompt": "{question}", "target": "{target}"},
        objective={"algorithm": "sft"},
        lora={},
        sampling={"prompts": 8},
        optimizer={"learning_rate": 1e-3},
    )


def _show(folder: Path) -> None:
    for arm in ("plain", "curriculum"):
        for run in map(umbel.Run, sorted(folder.glob(f"{arm}-*"))):
            steps = [line for line in run.metrics if "reward" in line]
            tokens = [0, *accumulate(line["completion_tokens"] for line in steps)]
            points = [
                f"{line['eval/reward']:.3f} at {tokens[line['step']] / 1000:.1f}k"
                for line in run.metrics
                if "eval/reward" in line
            ]
            flat = fmean(line["flat_groups"] for line in steps)
            print(f"{run.path.name}: {flat:.0%} of groups flat; {', '.join(points)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--arms", nargs="*", default=["plain", "curriculum"])
    parser.add_argument("--folder", type=Path, default="runs/curriculum")
    given = parser.parse_args()
    if not (warm := given.folder / "warm").exists():
        _warm_start(warm)
    for seed in given.seeds:
        for arm in given.arms:
            umbel.train(
                _settings(),
                model=warm,
                output=given.folder / f"{arm}-{seed}",
                seed=seed,
                steps=_STEPS,
                data={"curriculum": arm == "curriculum"},
                optimizer={"learning_rate": 1e-4},
            )
    _show(given.folder)


if __name__ == "__main__":
    main()
