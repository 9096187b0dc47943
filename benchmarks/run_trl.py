"""Time TRL's GRPOTrainer on one workload."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset, Image
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.episodes import TrlTool
from benchmarks.workloads import Workload


def run(
    model: str,
    rows: list[dict[str, Any]],
    workload: Workload,
    output: str,
    dtype: str,
    micro_batch: int,
    between_steps: Callable[[Any, int], None] = lambda model, step: None,
    **settings: Any,
) -> list[dict[str, float]]:
    """One record per step. `settings` are further `GRPOConfig` fields."""
    steps: list[dict[str, float]] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            steps.append({"seconds": -now()})

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            steps[-1]["seconds"] += now()
            between_steps(kwargs["model"], len(steps))

    class TimedTrainer(GRPOTrainer):
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            start = now()
            result = super()._generate(*args, **kwargs)
            prompt_ids, completion_ids, sampled_masks = result[:3]
            observed = sum(mask.count(0) for mask in sampled_masks or ())
            steps[-1] |= {
                "sampling_seconds": now() - start,
                "prompt_tokens": sum(map(len, prompt_ids)) / workload.group_size,
                "completion_tokens": sum(map(len, completion_ids)) - observed,
                "observed_tokens": observed,
            }
            return result

    tool, episodes = None, {}
    if workload.turns > 1:
        tool = TrlTool(workload, tokenizer := AutoTokenizer.from_pretrained(model))
        episodes = {"tools": [tool.look], "processing_class": tokenizer}
        settings["max_tool_calling_iterations"] = workload.turns - 1
        settings["generation_kwargs"] = {"max_new_tokens": workload.turn_tokens}
    config = GRPOConfig(
        output_dir=output,
        max_steps=len(rows) // workload.prompts,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.prompts * workload.group_size // micro_batch,
        num_generations=workload.group_size,
        max_completion_length=workload.max_tokens,
        learning_rate=workload.learning_rate,
        lr_scheduler_type="constant",
        temperature=workload.temperature,
        epsilon_high=0.28,
        beta=workload.beta,
        shuffle_dataset=False,
        seed=workload.seed,
        # The weights are loaded in `dtype` and stay in it: faster than autocast.
        model_init_kwargs={"dtype": dtype},
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    rank, dataset = workload.lora_rank, Dataset.from_list(rows)
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None
    trainer = TimedTrainer(
        peft_config=lora,
        model=model,
        reward_funcs=resolve_name(workload.reward),
        args=config,
        train_dataset=dataset.cast_column("image", Image()) if workload.images else dataset,
        callbacks=[Clock()],
        **episodes,
    )
    # TRL also ends at the chat template's end of turn, which would make the lengths differ.
    end_ids = [
        getattr(trainer.processing_class, "tokenizer", trainer.processing_class).eos_token_id
    ]
    trainer.eos_token_ids = trainer.generation_config.eos_token_id = end_ids
    trainer.generation_kwargs["eos_token_id"] = end_ids
    if tool:
        tool.fit(trainer)
    with patch("trl.trainer.grpo_trainer.parse_response", tool.parse) if tool else nullcontext():
        trainer.train()
    for step, logged in zip(steps, trainer.state.log_history, strict=False):
        step["flat_groups"] = logged["frac_reward_zero_std"]
    return steps


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
