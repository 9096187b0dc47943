"""Time umbel on one workload, with its default settings."""

from collections.abc import Callable
from typing import Any

from transformers import AutoTokenizer

import umbel
from benchmarks.episodes import environment
from benchmarks.workloads import Workload


def settings(
    model: str, rows: list[dict[str, Any]], workload: Workload, output: str, dtype: str
) -> dict[str, Any]:
    episodes = workload.turns > 1 and environment(workload, AutoTokenizer.from_pretrained(model))
    return ({"environment": episodes} if episodes else {}) | {
        "model": {"path": model, "train_vision": workload.images},
        "output": output,
        "dtype": dtype,
        "seed": workload.seed,
        "data": {"train": rows, "shuffle": False},
        "rewards": [workload.reward],
        "sampling": {
            "prompts": workload.prompts,
            "group_size": workload.group_size,
            "max_tokens": workload.max_tokens,
            "temperature": workload.temperature,
        },
        "objective": {"beta": workload.beta},
        "lora": {"rank": workload.lora_rank} if workload.lora_rank else False,
        "optimizer": {"learning_rate": workload.learning_rate},
        "checkpoint": {"keep": 0},  # TRL saves none either
    }


def run(
    model: str,
    rows: list[dict[str, Any]],
    workload: Workload,
    output: str,
    dtype: str,
    between_steps: Callable[[Any, int], None] = lambda model, step: None,
) -> list[dict[str, float]]:
    """One record per step. `between_steps` is not timed."""
    observed: list[dict[str, float]] = []

    class Caller(umbel.Listener):
        def on_start(self, control):
            self.model = control.model

        def on_record(self, record):
            masks = (each.trained_mask for group in record.groups for each in group.completions)
            observed.append({"observed_tokens": sum(mask.count(False) for mask in masks)})
            between_steps(self.model, record.step)

    steps = umbel.train(
        settings(model, rows, workload, output, dtype), listeners=[Caller()]
    ).metrics
    return [step | more for step, more in zip(steps, observed, strict=True)]
