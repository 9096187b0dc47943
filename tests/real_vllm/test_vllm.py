"""A real vLLM, in process and as a server. Run by `make test-vllm`."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

import pytest
import torch

import umbel
from tests import cuda_stand_ins
from umbel.cli.demo import demo_config
from umbel.cli.images_demo import images_demo_config
from umbel.model.hardware import choose_device, choose_dtype, dtype_name

pytestmark = pytest.mark.vllm
MODEL = demo_config()["model"]
DTYPE = dtype_name(choose_dtype("auto", choose_device("auto")))
ON_CPU = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}
ON_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
ENVIRONMENT = ON_LOOPBACK | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
ENVIRONMENT |= {} if torch.cuda.is_available() else ON_CPU
WEIGHTS = {"full": {}, "lora": {"lora": {}, "optimizer": {"learning_rate": 3e-4}}}
SEEDS = {("vllm-server", "full"): 2, ("vllm", "lora"): 3}


class Server:
    def __init__(self, lora, model=MODEL, *flags):
        self.model, self.flags = model, flags
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url, self.lora = f"http://127.0.0.1:{self.port}", lora
        self.start()

    def start(self):
        flags = (
            f"--model {self.model} --host 127.0.0.1 --port {self.port} --dtype {DTYPE} "
            "--max-model-len 256 --enforce-eager --block-size 32 --gpu-memory-utilization 0.3 "
            "--logprobs-mode processed_logprobs --generation-config vllm"
        ).split() + ["--enable-lora"] * self.lora
        ours = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        with open("server.log", "a") as log:  # noqa: PTH123
            self.process = subprocess.Popen(
                [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *flags, *self.flags],
                env=os.environ | ours,
                stdout=log,
                stderr=log,
            )

    def stop(self):
        self.process.terminate()
        self.process.wait()


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", os.cpu_count())))


def learn(engine, weights, vllm, listeners=()):
    seed = SEEDS.get((engine, weights), 0)
    run = umbel.train(
        demo_config(),
        output="run",
        steps=8,
        seed=seed,
        sampling={"engine": engine},
        evaluation={"samples": 1, "greedy": False},
        checkpoint={"keep": 0},
        vllm=vllm,
        listeners=listeners,
        **WEIGHTS[weights],
    )
    steps = [line for line in run.metrics if "reward" in line]
    gap, seconds = (
        fmean(line[key] for line in steps) for key in ("sampler_gap", "sampling_seconds")
    )
    print(f"{engine}, {weights}: sampler gap {gap:.2g}, sampling {seconds:.1f} s a step")
    before, after = (m["eval/rewards/exact_match"] for m in run.metrics if "eval/reward" in m)
    assert after - before >= 0.3
    assert gap < 0.05
    assert run.findings == []
    assert not list(run.path.glob(".umbel-*"))
    return run


@pytest.mark.parametrize("weights", WEIGHTS)
def test_the_demo_is_learned_in_process(weights):
    options = {"enforce_eager": True, "block_size": 32}
    learn("vllm", weights, {"max_length": 256, "options": options})


@pytest.mark.parametrize("weights", WEIGHTS)
def test_the_demo_is_learned_through_a_server_that_restarts(weights, capsys):
    server = Server(weights == "lora")

    class Restart(umbel.Listener):
        def on_record(self, record):
            if record.step == 4:
                server.stop()
                server.start()

    try:
        learn("vllm-server", weights, {"url": server.url}, [Restart()])
    finally:
        server.stop()
        print(printed := capsys.readouterr().out)
    assert "gets the weights again" in printed


@pytest.mark.parametrize(
    ("engine", "trains"), [("vllm", False), ("vllm", True), ("vllm-server", True)]
)
def test_an_image_that_is_sent_again_passes_the_tower_as_it_is_now(engine, trains):
    keys, server = images_demo_config(), None
    model, rows = keys["model"] | {"train_vision": trains}, keys["data"]["train"][:1]
    vllm = {"max_length": 256, "options": {"enforce_eager": True, "block_size": 32}}
    vllm["options"] |= {"skip_mm_profiling": True, "limit_mm_per_prompt": {"image": 1}}
    if engine == "vllm-server":
        flags = "--enable-scale-out", "--skip-mm-profiling", "--mm-processor-kwargs"
        server = Server(False, model["path"], *flags, json.dumps(model["processor_options"]))
        vllm = {"url": server.url, "wait_seconds": 400}
    try:
        run = umbel.train(
            model=model,
            output="run",
            steps=2,
            data={"train": rows},
            rewards=[lambda completion: len(completion)],
            sampling={
                "engine": engine,
                "prompts": 1,
                "group_size": 8,
                "max_tokens": 4,
                "temperature": 2,
            },
            optimizer={"learning_rate": 3e-5},
            checkpoint={"keep": 0},
            vllm=vllm,
        )
    finally:
        if server:
            server.stop()
    print(engine, "sampler gaps:", gaps := [line["sampler_gap"] for line in run.metrics])
    assert run.metrics[0]["grad_norm"] > 0 and max(gaps) < (1e-3 if DTYPE == "float32" else 0.05)


@pytest.mark.parametrize("engine", ["vllm", "vllm-server"])
def test_weights_are_transferred_without_the_disk(engine, monkeypatch, capsys):
    """Without a GPU all is vLLM's own but the calls that move the bytes."""
    options, flags = {"enforce_eager": True, "block_size": 32}, []
    if not torch.cuda.is_available():
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        cuda_stand_ins.in_trainer(monkeypatch)
        cuda_stand_ins.in_vllms_modules(monkeypatch)
        options["worker_extension_cls"] = "tests.real_vllm.worker.WithoutCuda"
        flags = ["--worker-extension-cls", options["worker_extension_cls"]]
    elif engine == "vllm-server":
        pytest.skip("NCCL needs the server on a GPU of its own")
    vllm, server = {"max_length": 256, "options": options}, None
    if engine == "vllm-server":
        server = Server(False, MODEL, "--weight-transfer-config", '{"backend": "nccl"}', *flags)
        vllm = {"url": server.url}

    class Restart(umbel.Listener):
        def on_record(self, record):
            assert not list(Path("run").glob(".umbel-*"))
            if server and record.step == 2:
                server.stop()
                server.start()

    try:
        run = umbel.train(
            model=MODEL,
            output="run",
            steps=3,
            data={"train": ["Name a colour."]},
            rewards=[lambda completion: len(completion)],
            sampling={"engine": engine, "prompts": 1, "group_size": 8, "max_tokens": 6},
            optimizer={"learning_rate": 1e-4},
            checkpoint={"keep": 0},
            vllm=vllm,
            listeners=[Restart()],
        )
    finally:
        if server:
            server.stop()
        print(printed := capsys.readouterr().out)
    print(engine, "sampler gaps:", gaps := [line["sampler_gap"] for line in run.metrics])
    assert "which is slower" not in printed and run.metrics[0]["grad_norm"] > 0
    assert max(gaps) < (1e-3 if DTYPE == "float32" else 0.05)


def test_with_a_lag_and_a_slow_reward_the_demo_is_learned_as_well():
    class Waiting(umbel.Listener):
        seconds = 0

        def on_record(self, record):
            if record.step == 1 and record.split == "train":
                Waiting.seconds = Waiting.seconds or record.metrics["update_seconds"]

    def wait(completions, trainer_state):
        time.sleep(Waiting.seconds)
        return [0] * len(completions)

    keys, found = demo_config(), {}
    keys["rewards"].append({"use": wait, "weight": 0})
    for lag in (0, 1):
        run = umbel.train(
            keys,
            output=f"lag{lag}",
            steps=8,
            sampling={"engine": "vllm", "lag": lag},
            evaluation={"samples": 1, "greedy": False},
            checkpoint={"keep": 0},
            vllm={"max_length": 256, "options": {"enforce_eager": True, "block_size": 32}},
            listeners=[Waiting()],
        )
        steps = [line for line in run.metrics if "reward" in line][1:-1]
        times = {k: round(fmean(s[k] for s in steps), 1) for k in steps[0] if "seconds" in k}
        found[lag] = last = run.metrics[-1]
        print(f"lag {lag}: {times}", *(last[f"eval/{k}reward"] for k in ("", "low/", "high/")))
    assert found[1]["eval/low/change"] > 0
    assert found[1]["eval/high/reward"] >= found[0]["eval/low/reward"]
