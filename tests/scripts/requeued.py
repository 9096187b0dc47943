"""A script in the manner of the R1 tutorials, for a queue that may start it more than once."""

import os
import sys

import torch
from accelerate.logging import get_logger
from datasets import Dataset
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from umbel.compat.trl import GRPOConfig, GRPOTrainer, ModelConfig, TrlParser, get_peft_config


def letters(completions, **kwargs):
    return [sum(map(str.isalpha, text)) for text in completions]


class Polite(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        trainer.accelerator.wait_for_everyone()


args, model = TrlParser((GRPOConfig, ModelConfig)).parse_args_and_config()
with args.main_process_first():
    if args.process_index == 0:
        Dataset.from_dict({"prompt": list("abcdefgh")}).save_to_disk("rows")
    rows = Dataset.load_from_disk("rows")
last = get_last_checkpoint(args.output_dir) if os.path.isdir(args.output_dir) else None  # noqa: PTH112
trainer = GRPOTrainer(
    model.model_name_or_path,
    letters,
    args,
    rows,
    callbacks=[Polite()],
    peft_config=get_peft_config(model),
)
trainer.save_metrics("train", trainer.train(resume_from_checkpoint=last).metrics)
trainer.model.config.use_cache = False
trainer.save_model("saved")
args.distributed_state.wait_for_everyone()
ranks = trainer.accelerator.gather(torch.tensor([args.process_index]))
get_logger(__name__).info("Saved.")
if trainer.accelerator.is_main_process:
    trainer.create_model_card(tags=["mine"])
trainer.end()
sys.exit(ranks.tolist() != list(range(args.world_size)))
