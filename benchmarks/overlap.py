"""A step with `sampling.lag = 1` against one without, through vLLM's CPU build, with a reward that
waits as long as the update takes. The trainer and vLLM have one thread each."""

import os
import tempfile
import time
from statistics import fmean

import torch

import umbel
from umbel.cli.demo import demo_config

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}
STEPS = 6  # two warm up and time the update, and the last samples nothing ahead


class Updates(umbel.Listener):
    """The reward waits as long as the second update without a lag took, in both runs."""

    seconds = 0.0

    def on_record(self, record) -> None:
        if "lag" not in record.metrics and record.step == 2:
            self.seconds = record.metrics["update_seconds"]


def main() -> None:
    os.environ.update(ENVIRONMENT)
    torch.set_num_threads(1)
    updates, keys, seconds = Updates(), demo_config(), []

    def waits(completions: list[str]) -> list[int]:
        time.sleep(updates.seconds)
        return [n % 2 for n in range(len(completions))]  # so that every completion trains

    for lag in (0, 1):
        with tempfile.TemporaryDirectory() as folder:
            run = umbel.train(
                model=keys["model"],
                data={k: v for k, v in keys["data"].items() if not k.startswith("eval")},
                output=f"{folder}/run",
                steps=STEPS,
                rewards=[waits],
                sampling={"engine": "vllm", "lag": lag, "prompts": 2, "max_tokens": 16},
                vllm={"max_length": 256, "options": {"enforce_eager": True, "block_size": 32}},
                checkpoint={"keep": 0},
                listeners=[updates],
            )
            steps = run.metrics[2:-1]
        means = {key: fmean(s[key] for s in steps) for key in steps[0] if "seconds" in key}
        print(f"lag {lag}:", ", ".join(f"{key} {value:.1f}" for key, value in means.items()))
        seconds.append(means["seconds"])
    print(f"A lag makes a step {seconds[0] / seconds[1]:.2f} times as fast.")


if __name__ == "__main__":
    main()
