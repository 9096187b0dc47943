"""Time umbel on one workload, with its default settings."""

from collections.abc import Callable
from typing import Any

import umbel
from benchmarks.workloads import Workload


def settings(
    model: str, rows: list[dict[str, Any]], workload: Workload, output: str, dtype: str
) -> dict[str, Any]:
    return {
        "model": model,
        "output": output,
        "dtype": dtype,
        "seed": workload.seed,
        "data": {"train": rows, "shuffle": False},
        "rewards": [workload.reward],
        "sampling": {
            "prompts": workload.prompts,
            "group_size": workload.group_size,
            "max_tokens": workload.max_tokens,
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

    class Caller(umbel.Listener):
        def on_start(self, control):
            self.model = control.model

        def on_record(self, record):
            between_steps(self.model, record.step)

    return umbel.train(settings(model, rows, workload, output, dtype), listeners=[Caller()]).metrics
