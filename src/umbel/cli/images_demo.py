"""`umbel demo images`: train a vision-language model on generated pictures."""

from collections.abc import Sequence
from typing import Any

import umbel
from umbel.config import load_config
from umbel.distributed.launch import is_rank_zero
from umbel.recipes.pictures import make_rows
from umbel.store.baselines import comparable
from umbel.system.terminal import make_console


def images_demo_config() -> dict[str, Any]:
    return {
        "model": {
            "path": "HuggingFaceTB/SmolVLM-256M-Instruct",
            "processor_options": {"do_image_splitting": False},
        },
        "steps": 28,
        "data": {"train": make_rows(256, held_out=False), "eval": make_rows(64, held_out=True)},
        "rewards": ["umbel.recipes.pictures.right_place"],
        "sampling": {"prompts": 8, "group_size": 16, "max_tokens": 6},
        "lora": {},
        "optimizer": {"learning_rate": 1e-4},
        "evaluation": {"samples": 4},
    }


def run_images_demo(overrides: Sequence[str], overwrite: bool, resume: bool) -> None:
    config = load_config(images_demo_config(), overrides)
    console = make_console()
    console.quiet = not is_rank_zero()
    console.print("The task: say where the red one of four shapes is. No answer is ever shown to")
    console.print("the model. The held-out pictures are new to it, and the report shows them.\n")
    evaluations = comparable(umbel.train(config, overwrite=overwrite, resume=resume).metrics)
    for what, key in (("sampled", "eval/pass@1"), ("greedy", "eval/greedy_pass")):
        if evaluations and evaluations[-1].get(key) is not None:
            was, now = evaluations[0][key], evaluations[-1][key]
            text = f"Held-out answers that are right, {what}: {was:.0%} before, {now:.0%} after."
            console.print(text, style="bold", soft_wrap=True)
