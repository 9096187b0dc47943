"""TRL scripts in processes of their own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import umbel
from tests.test_distributed import LOCAL

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[1] / "scripts" / "requeued.py"


@pytest.mark.parametrize("flags", ["--use_peft", "--fsdp full_shard"])
def test_a_requeued_script_resumes_in_two_processes(model_folder, flags):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
    flags += f" --model_name_or_path {model_folder} --output_dir run --num_generations 4 --use_cpu"
    flags += " --max_completion_length 4 --learning_rate 1e-2 --bf16 false --save_steps 1"
    command = [sys.executable, *launcher.split(), "--master-port=29519", SCRIPT, *flags.split()]
    for steps in "12":
        done = subprocess.run(
            [*command, "--max_steps", steps], env=LOCAL, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout + done.stderr
    assert "Resuming after step 1" in done.stdout
    assert len(umbel.Run("run").metrics) == 2
    (saved,) = Path("saved").glob("*.safetensors")
    torch.testing.assert_close(load_file(Path("run/checkpoint-2", saved.name)), load_file(saved))


LOGS_TO_WANDB = """
import sys, wandb
from transformers import TrainerCallback
from umbel.compat.trl import GRPOConfig, GRPOTrainer

class Mine(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        wandb.log({"from_callback": 1})

args = GRPOConfig("run", max_steps=1, max_completion_length=2, report_to="wandb")
reward = lambda completions, **_: list(map(len, completions))
trainer = GRPOTrainer(sys.argv[1], reward, args, [{"prompt": "a"}], callbacks=[Mine])
trainer.train()
trainer.log({"from_script": 2})
assert {"from_callback", "from_script", "reward"} <= set(wandb.run.summary.keys())
wandb.finish()
"""


def test_a_script_and_its_run_log_into_one_wandb_run(model_folder):
    offline = LOCAL | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    subprocess.run([sys.executable, "-c", LOGS_TO_WANDB, model_folder], env=offline, check=True)
