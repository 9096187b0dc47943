"""Planning for GPUs that are not at hand, and the Slurm script."""

# ruff: noqa: F811

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tomli_w
from transformers import LlamaConfig

import umbel as library
from tests.test_cli import umbel  # noqa: F401
from tests.test_distributed import LOCAL, usual
from umbel.commands.checking.cluster import Cluster
from umbel.config import load_config

SHAPES = {
    "1.5B": (1536, 8960, 28, 12, 2),
    "7B": (3584, 18944, 28, 28, 4),
    "32B": (5120, 27648, 64, 40, 8),
}


def config_of(size, **keys):
    hidden, inner, layers, heads, key_heads = SHAPES[size]
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "vocab_size": 152064}
    LlamaConfig(**sizes).save_pretrained(size)
    return {"model": size, "data": {"train": "rows.jsonl"}, "rewards": ["exact"]} | keys


@pytest.mark.parametrize(
    ("size", "keys", "gpus", "expected"),
    [
        ("1.5B", {}, 1, "data_parallel on 1 GPU"),
        ("7B", {}, 1, None),
        ("7B", {}, 4, "fsdp on 4 GPUs"),
        ("7B", {"lora": True}, 4, "data_parallel on 4 GPUs"),
        ("7B", {"optimizer": {"name": "adamw_8bit"}}, 8, None),
        ("32B", {}, 8, None),
        ("32B", {}, 16, "fsdp on 14 GPUs, a vLLM server on 2"),
    ],
)
def test_the_simplest_strategy_that_fits_is_chosen(size, keys, gpus, expected):
    plans = Cluster(gpus, 80e9, 8).plans(load_config(config_of(size, **keys)), print)
    assert next((plan.name for plan in plans if plan.fits), None) == expected


def test_the_command_needs_neither_weights_nor_data(umbel):
    Path("c.toml").write_text(tomli_w.dumps(config_of("32B")))
    command = "check", "c.toml", "--gpus", 16, "--gpu-memory", 80
    printed = umbel(*command)[1]
    assert "--nnodes 2" in printed and "distributed.strategy=fsdp" in printed
    plan = json.loads(umbel(*command, "--json")[1])["plans"][-1]
    parameters = 32.76e9
    assert sum(plan["device_bytes"].values()) == pytest.approx(16 * parameters / 14, rel=0.05)
    assert plan["host_bytes"] == pytest.approx(2 * parameters + 8 * 3.11e9, rel=0.01)  # embeddings


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["pre-emption", "time limit"])
def test_the_slurm_script_saves_and_goes_on(model_folder, cause):
    stand_ins = {
        "srun": 'echo $$ > step; exec "$@"',
        "scancel": "kill -TERM $(cat step)",
        "scontrol": 'if [ $1 = show ]; then echo 127.0.0.1; else echo "$@" > requeued; fi',
    }
    for name, text in stand_ins.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    Path("c.toml").write_text(tomli_w.dumps(usual(model_folder) | {"steps": 40, "checkpoint": {}}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        variables = {"PORT": str(free.getsockname()[1]), "PROCESSES": "2", "SLURM_JOB_ID": "7"}
    path = os.pathsep.join([str(Path.cwd()), str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = (
        LOCAL | variables | {"SLURM_NNODES": "1", "PATH": path, "PET_LOCAL_ADDR": "127.0.0.1"}
    )
    command = ["bash", Path(__file__).parents[1] / "examples" / "train.slurm", "c.toml"]
    job, metrics = subprocess.Popen(command, env=variables), Path("runs/7/metrics.jsonl")
    while not metrics.exists() or metrics.read_text().count("\n") < 3:
        assert job.poll() is None
        time.sleep(0.02)
    if cause == "pre-emption":
        os.kill(int(Path("step").read_text()), signal.SIGTERM)
    job.send_signal(signal.SIGTERM if cause == "pre-emption" else signal.SIGUSR1)
    job.wait(120)
    assert json.loads(Path("runs/7/run.json").read_text())["status"] == "stopped"
    assert Path("requeued").exists() == (cause == "time limit")
    saved = [*Path("runs/7/checkpoints").iterdir()]
    subprocess.run(command, env=variables, check=True)
    steps = [line["step"] for line in library.Run("runs/7").metrics if "reward" in line]
    assert saved and steps == [*range(1, 41)]
