"""A process's peak memory under FSDP2 against one process's, on a random model of 1.2B parameters
with LoRA: while it loads, computes a step, and saves, and then while the run is exported merged."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import umbel
import umbel.trainer
from benchmarks.processes import in_fresh_process

SHAPE = {  # that of Llama 3.2 1B
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


class Peaks(dict[str, float]):
    """Resident gigabytes, mapped files included, read every 2 ms."""

    def __init__(self, phase: str) -> None:
        self.phase = phase
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        process = psutil.Process()
        while True:
            phase, held = self.phase, process.memory_info().rss / 1e9
            self[phase] = max(self.get(phase, 0), held)
            time.sleep(0.002)


def save_random_model(folder: str) -> None:
    AutoModelForCausalLM.from_config(LlamaConfig(**SHAPE), dtype=torch.bfloat16).save_pretrained(
        folder
    )
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)


def train(keys: dict[str, Any]) -> None:
    peaks = Peaks("loading")
    session, loop = umbel.trainer.Session, umbel.trainer._loop

    def begun(*arguments: Any) -> Any:
        peaks.phase = "computing"
        return session(*arguments)

    def ended(*arguments: Any) -> None:
        loop(*arguments)
        peaks.phase = "saving"

    umbel.trainer.Session, umbel.trainer._loop = begun, ended
    rewards: list[Callable[..., float]] = [lambda completion: len(completion)]
    umbel.train(keys, rewards=rewards * ("objective" not in keys))
    Path(f"{keys['output']}.{os.environ['RANK']}").write_text(json.dumps(peaks))


def export(run: str) -> dict[str, float]:
    peaks = Peaks("exporting")
    umbel.Run(run).export(f"{run}-merged", merge=True)
    return peaks


def measure(keys: dict[str, Any], processes: int) -> dict[str, float]:
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1"
    launcher += f" --nproc-per-node {processes} -m"
    command = [sys.executable, *launcher.split(), __spec__.name, "--train", json.dumps(keys)]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(done.stdout + done.stderr)
    ranks = [json.loads(Path(f"{keys['output']}.{n}").read_text()) for n in range(processes)]
    return {phase: max(each[phase] for each in ranks) for phase in ranks[0]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharding", description=__doc__)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--samples", action="store_true", help="GRPO with the built-in engine")
    parser.add_argument("--train", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        return train(options.train)
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(save_random_model, model := f"{folder}/model")
        rows = [{"prompt": f"Add {n} and 2.", "sum": str(n + 2)} for n in range(options.processes)]
        keys = {"model": model, "dtype": options.dtype, "steps": 1, "lora": True}
        keys |= {"distributed": {"strategy": "fsdp"}, "data": {"train": rows}}
        keys["sampling"] = {"prompts": options.processes}
        if options.samples:
            keys["sampling"] |= {"group_size": 2, "max_tokens": 4}
        else:
            keys |= {"objective": {"algorithm": "sft"}, "data": {"train": rows, "target": "{sum}"}}
        alone, sharded = (
            measure(keys | {"output": f"{folder}/{n}"}, n) for n in (1, options.processes)
        )
        for phase, held in sharded.items():
            share = held / alone[phase]
            print(f"{phase}: {alone[phase]:.2f} GB alone, {held:.2f} sharded, {share:.2f}")
        held = in_fresh_process(export, f"{folder}/{options.processes}")["exporting"]
        print(f"exporting: {held:.2f} GB, {held / alone['loading']:.2f} of loading alone")
    return None


if __name__ == "__main__":
    main()
