"""Several processes on gloo, under torchrun, against one."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import tomli_w
import torch
from safetensors.torch import load_file

import umbel
from tests.conftest import saved_model
from tests.fake_vllm import FakeVllm
from tests.scripted import three_of_eight
from tests.test_gradients import assert_same_gradient
from tests.test_offline import scored_rows
from tests.test_resume import final
from tests.vision import picture, tiny_vlm
from umbel.config import load_config
from umbel.distributed.world import World
from umbel.model.lazy import values_of
from umbel.store.checkpoints import Checkpoints, read_checkpoint
from umbel.training.tensor_files import read_tensors

SCRIPT = Path(__file__).with_name("ranks.py")
STRATEGIES = "data_parallel", "fsdp"
LOCAL = os.environ | {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
pytestmark = pytest.mark.xdist_group("ranks")


def reward(name):
    return [{"use": f"{SCRIPT}:{name}", "name": "r"}]


def usual(model):
    """Five prompts divide by neither two nor three, and a micro-batch holds about two
    completions."""
    rows = [{"prompt": "say " * (1 + n % 3) + str(n), "flat": n == 2} for n in range(10)]
    return {
        "model": model,
        "steps": 3,
        "device": "cpu",
        "dtype": "float32",
        "data": {"train": rows, "eval": ["a", "bb", "ccc"], "shuffle": False},
        "rewards": reward("letters"),
        "sampling": {"prompts": 5, "group_size": 3, "max_tokens": 6},
        "optimizer": {"learning_rate": 1e-3, "max_grad_norm": 0},
        "memory": {"pack_tokens": 40},
        "checkpoint": {"every": 1, "keep": 3},
    }


SYNCED = {"beta": 0.5, "sync_every": 1}
CASES = {
    "full": {"objective": SYNCED},
    "lora": {"lora": {"rank": 4}, "objective": SYNCED, "memory": {"gradient_checkpointing": True}},
    "several updates": {"objective": {"updates": 2, "iterations": 2, "entropy_bonus": 0.1}},
    "one has work": {
        "data": {"train": ["a", {"prompt": "b", "flat": True}]},
        "sampling": {"prompts": 2, "max_tokens": 4},
    },
    "episodes": {
        "environment": {"use": f"{SCRIPT}:Game", "max_turns": 3, "max_turn_tokens": 3},
        "sampling": {"prompts": 3, "group_size": 3, "max_tokens": 50},
    },
    "warm start": {
        "data": {
            "train": [{"prompt": "a" * n, "b": "b" * n} for n in range(1, 8)],
            "target": "{b}",
        },
        "rewards": [],
        "sampling": {"prompts": 5},
        "objective": {"algorithm": "sft"},
        "lora": {"rank": 3, "modules_to_save": ["norm"]},
    },
    "project": {
        "data": {
            "train": [
                {"path": [{"prompt": str(n), "flat": n < 2} for n in range(4)], "weight": 2},
                {"path": [{"prompt": "a", "flat": True}, {"prompt": "b"}], "weight": 1},
            ],
            "curriculum": True,
        },
        "objective": {"loss": "umbel.objective.surrogates.clipped", "iterations": 2},
    },
    "images": {"sampling": {"prompts": 2, "group_size": 3, "max_tokens": 4}},  # see `Runs`
    "offline": {
        "data": {"train": scored_rows(10), "eval_share": 0.3},
        "rewards": [],
        "objective": {"algorithm": "listwise", "length_normalize": True},
        "memory": {"pack_tokens": 25},
    },
}
TROUBLES = {
    "raises": {"rewards": reward("raises_on_one")},
    "signalled": {"rewards": reward("signalled_on_one")},
    "no room": {"rewards": reward("fills_the_disk_of_one")},
    "no work": {"data": {"train": [{"prompt": "a", "flat": True}]}},
    "half": {
        "dtype": "bfloat16",
        "lora": {},
        "objective": SYNCED,
        "rewards": reward("warns_on_one"),
    },
}


def torchrun(size, *arguments, **options):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    launcher += ["--standalone", "--local-addr=127.0.0.1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*launcher, *map(str, arguments)], env=LOCAL, **pipes | options)


class Runs:
    """Each world is launched once, for all its cases: starting it is most of the time."""

    def __init__(self, folder):
        self.folder, self.printed, self._outcomes = folder, {}, {}
        self.usual = usual(saved_model(folder / "model", initializer_range=0.05))
        self.server = FakeVllm(self.usual["model"])
        vlm, (model, processor) = folder / "vlm", tiny_vlm("idefics3")
        for each in (model, processor):
            each.save_pretrained(vlm)
        picture(0).save(folder / "0.png")
        # One process has only text.
        rows = [{"prompt": "a", "image": str(folder / "0.png")}, {"prompt": "b", "image": None}]
        CASES["images"] |= {"model": str(vlm), "data": {"train": rows}}

    def path(self, size, strategy, case):
        if size > 1:
            self.outcomes(size)
        elif not (self.folder / f"1 {case}").exists():
            umbel.train(self.usual | CASES[case], output=self.folder / f"1 {case}")
        return self.folder / (f"{size} {strategy} {case}" if size > 1 else f"1 {case}")

    def outcomes(self, size):
        if size not in self._outcomes:
            self._launch(size)
        return self._outcomes[size]

    def lagged(self, output, strategy="data_parallel"):
        sampling = self.usual["sampling"] | {"engine": "vllm-server", "lag": 1}
        keys = {"sampling": sampling, "vllm": {"url": self.server.url}, "output": output}
        return self.usual | keys | {"distributed": {"strategy": strategy}}

    def _launch(self, size):
        cases = (
            CASES | TROUBLES
            if size == 2
            else {k: CASES[k] for k in ("full", "lora", "one has work")}
        )
        configs = {}
        for strategy in STRATEGIES:
            for case, source in (("resumed", "full"), ("apart", "lora")):
                copy = self.folder / f"{size} {strategy} {case}"
                shutil.copytree(self.path(1, None, source), copy)
                for step in (2, 3):
                    shutil.rmtree(copy / f"checkpoints/step-{step}")
            for case, keys in (cases | {"resumed": CASES["full"] | {"resume": True}}).items():
                own = {"output": f"{size} {strategy} {case}", "distributed": {"strategy": strategy}}
                configs[f"{strategy} {case}"] = self.usual | keys | own
        if size == 2:
            configs["three of eight"] = {"model": self.usual["model"], "output": "three of eight"}
            configs |= {f"{each} lag": self.lagged(f"2 {each} lag", each) for each in STRATEGIES}
            (self.folder / "elsewhere").mkdir()
            apart = {"output": "/proc/self/cwd/2 fsdp apart", "resume": True}
            configs["apart"] = self.usual | CASES["lora"] | apart
            configs["apart"]["distributed"] = {"strategy": "fsdp"}
            slow = {"rewards": reward("slow_on_one"), "distributed": {"timeout_seconds": 5}}
            configs["slow"] = (
                self.usual | slow | {"steps": 1, "output": "slow", "data": {"train": ["a"]}}
            )
        (self.folder / f"{size}.json").write_text(json.dumps(configs))
        process = torchrun(size, SCRIPT, f"{size}.json", cwd=self.folder)
        try:
            self.printed[size] = process.communicate(timeout=400)[0]
        finally:
            process.terminate()
        assert process.returncode == 0, self.printed[size][-5000:]
        files = (self.folder / f"{size}.json.{rank}" for rank in range(size))
        self._outcomes[size] = [json.loads(file.read_text()) for file in files]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with (found := Runs(tmp_path_factory.mktemp("ranks"))).server:
        yield found


def stored(path, step, kind):
    found = read_tensors(path / f"checkpoints/step-{step}", kind)
    return {name: values_of(each) for name, each in found.items()}


def first_moments(path, step):
    """After one update, Adam's first moment is a tenth of the gradient."""
    slots = stored(path, step, "optimizer")
    return {name: 10 * value for name, value in slots.items() if name.endswith("/exp_avg")}


def assert_alike(path, alone):
    found, expected = umbel.Run(path), umbel.Run(alone)
    texts = [
        [[c["text"] for c in g["completions"]] for g in run.completions]
        for run in (found, expected)
    ]
    assert texts[0] == texts[1]
    for ours, theirs in zip(found.metrics, expected.metrics, strict=True):
        keys = {k for k, v in theirs.items() if v is not None and "seconds" not in k} - {
            "computed_tokens"
        }
        assert {k: ours[k] for k in keys} == pytest.approx(
            {k: theirs[k] for k in keys}, rel=1e-3, abs=1e-5
        )
    assert_same_gradient(first_moments(path, 3), first_moments(alone, 3), 1e-3)
    torch.testing.assert_close(final(found), final(expected), rtol=0, atol=2e-4)


def sized(*cases):
    return [(2, case) for case in cases] + [
        pytest.param(3, case, marks=pytest.mark.slow)
        for case in cases
        if case in ("full", "lora", "one has work", "resumed")
    ]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("size", "case"), sized(*CASES))
def test_samples_gradients_and_metrics_are_those_of_one_process(runs, size, strategy, case):
    outcomes = [each[f"{strategy} {case}"] for each in runs.outcomes(size)]
    assert "error" not in outcomes[0], outcomes
    path, alone = runs.path(size, strategy, case), runs.path(1, None, case)
    tolerance = 1e-3 if case == "several updates" else 1e-5  # there Adam has already stepped
    assert_same_gradient(first_moments(path, 1), first_moments(alone, 1), tolerance)
    assert_alike(path, alone)
    assert len({each["checksum"] for each in outcomes}) == (size if strategy == "fsdp" else 1)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("size", "case"), sized("resumed"))
def test_a_checkpoint_resumes_on_another_number_of_processes(runs, size, strategy, case):
    alone = runs.path(1, None, "full")
    assert_alike(runs.path(size, strategy, case), alone)
    shutil.copytree(runs.path(size, strategy, "full"), "back")
    shutil.rmtree("back/checkpoints/step-3")
    umbel.train(runs.usual | CASES["full"], output="back", resume=True)
    assert_alike(Path("back"), alone)


def test_each_process_writes_its_own_rows_as_safetensors(runs):
    folder = runs.path(2, "fsdp", "full") / "checkpoints/step-2"
    kinds = "weights", "optimizer", "reference"
    shards = {f"{kind}-{rank}-1.safetensors" for kind in kinds for rank in (0, 1)}
    assert {file.name for file in folder.iterdir()} == shards | {"state.json", "config.toml"}
    (checkpoint := read_checkpoint(folder)).verify()
    assert checkpoint.version == 2 and checkpoint.files.keys() > shards
    own = [load_file(folder / f"weights-{rank}-1.safetensors") for rank in (0, 1)]
    assert [len(each["model.embed_tokens.weight"]) for each in own] == [130, 129]
    exported = umbel.Run(folder.parents[1]).export("exported", checkpoint=3)
    found, expected = (
        load_file(exported / "model.safetensors"),
        final(umbel.Run(folder.parents[1])),
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_without_a_shared_disk_rank_0_reads_and_writes_for_all_and_says_so(runs):
    assert_alike(path := runs.path(2, "fsdp", "apart"), runs.path(1, None, "lora"))
    assert read_checkpoint(path / "checkpoints/step-3").version == 1
    assert runs.printed[2].count("Process 1 does not see") == 1
    assert not list((runs.folder / "elsewhere").iterdir())


def test_a_shard_that_cannot_be_written_leaves_no_checkpoint_and_stops_all(runs):
    assert all("The disk is full" in each["fsdp no room"]["error"] for each in runs.outcomes(2))
    assert [each.name for each in (runs.path(2, "fsdp", "no room") / "checkpoints").iterdir()] == [
        "step-1"
    ]


@pytest.mark.slow
def test_kills_while_shards_are_written_change_no_bit(model_folder):
    keys = usual(model_folder) | CASES["full"] | {"steps": 12, "distributed": {"strategy": "fsdp"}}
    Path("c.toml").write_text(tomli_w.dumps(keys))
    command = "-m", "umbel", "train", "c.toml", "--resume"
    for step, written in ((2, "shard-*"), (5, "weights-1-*"), (8, "reference-0-*")):
        process = torchrun(2, *command, "output=run", stdout=subprocess.DEVNULL)
        while not Path(f"run/checkpoints/step-{step - 1}").exists():
            assert process.poll() is None
            time.sleep(0.01)
        ranks = psutil.Process(process.pid).children()
        while not any(Path("run/checkpoints").glob(f".step-*.partial/{written}")):
            assert process.poll() is None
        for each in ranks:
            each.kill()
        process.wait()
        for path in Checkpoints(Path("run")).paths():
            read_checkpoint(path).verify()
    for output in ("run", "whole"):
        printed = (process := torchrun(2, *command, f"output={output}")).communicate()[0]
        assert process.returncode == 0, printed
    torch.testing.assert_close(final(umbel.Run("run")), final(umbel.Run("whole")), rtol=0, atol=0)


def test_when_three_of_eight_call_tools_each_process_continues_and_closes_its_own(runs):
    main, other = (each["three of eight"] for each in runs.outcomes(2))
    alone = three_of_eight(runs.usual["model"], "run")
    for key in ("ids", "results", "scores"):
        assert main[key] == alone[key]
    assert main["grad_norm"] == pytest.approx(alone["grad_norm"], rel=1e-4)
    assert (sorted(main["closed"]), other["closed"]) == (sorted("ac" * 8), ["b"] * 8)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_with_a_lag_two_processes_train_as_one_does(runs, strategy):
    assert "error" not in runs.outcomes(2)[0][f"{strategy} lag"]
    alone, path = umbel.train(runs.lagged("alone")), runs.folder / f"2 {strategy} lag"
    assert_same_gradient(first_moments(path, 2), first_moments(alone.path, 2), 1e-3)
    assert_alike(path, alone.path)


def test_under_fsdp_each_of_two_holds_half(runs):
    for outcomes in runs.outcomes(2):
        share = outcomes["fsdp no work"]["bytes"] / outcomes["data_parallel no work"]["bytes"]
        assert share == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("case", "error"), [("raises", "KeyError: 'only here'"), ("signalled", "SystemExit: 143")]
)
def test_what_stops_one_process_stops_all_with_the_last_step_saved(runs, strategy, case, error):
    assert all(error in each[f"{strategy} {case}"]["error"] for each in runs.outcomes(2))
    path = runs.path(2, strategy, case)
    assert json.loads((path / "run.json").read_text())["status"] == "stopped"
    torch.testing.assert_close(final(umbel.Run(path)), stored(path, 1, "weights"), rtol=0, atol=0)


def test_a_slow_reward_is_waited_for_and_half_precision_runs(runs):
    for outcomes in runs.outcomes(2):
        assert all(
            "checksum" in outcomes[name] for name in ("slow", "fsdp half", "data_parallel half")
        )
    sharded, whole = (umbel.Run(runs.path(2, each, "half")).metrics[1] for each in STRATEGIES)
    assert sharded["kl"] == whole["kl"] == 0
    assert sharded["grad_norm"] == pytest.approx(whole["grad_norm"], rel=0.05)


def test_there_is_one_console_and_it_has_every_process_warnings(runs):
    runs.outcomes(2)
    assert len(re.findall("rows, into .*2 fsdp full", runs.printed[2])) == 1
    assert runs.printed[2].count("said by process 1") == 2  # once in each of two runs


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_sigterm_to_torchrun_saves_the_last_finished_step(model_folder, strategy):
    keys = usual(model_folder) | {"output": "run", "steps": 10**6, "checkpoint": {}}
    Path("c.toml").write_text(tomli_w.dumps(keys | {"distributed": {"strategy": strategy}}))
    process = torchrun(2, "-m", "umbel", "train", "c.toml")
    next(line for line in process.stdout if line.startswith("step"))
    start = time.monotonic()
    process.send_signal(signal.SIGTERM)
    assert "Run stopped" in process.communicate()[0]
    assert time.monotonic() - start < 30  # when torchrun kills
    last = umbel.Run("run").metrics[-1]["step"]
    assert Path(f"run/checkpoints/step-{last}/state.json").exists()


def test_a_listeners_model_under_fsdp_is_whole_or_refuses(runs):
    path = runs.path(2, "fsdp", "full")
    seen, saved = load_file(path / "seen-3/model.safetensors"), final(umbel.Run(path))
    assert seen.keys() == saved.keys() and all(torch.equal(seen[k], saved[k]) for k in saved)
    path = runs.path(2, "fsdp", "offline")
    assert "in shards" in (path / "seen-3.txt").read_text()
    assert not list(path.glob("seen-*/*.safetensors"))


def test_groups_are_assigned_so_that_tokens_balance():
    assert World().balanced([5, 1, 9, 3, 2, 2], ranks=2) == [1, 1, 0, 1, 1, 0]  # 11 tokens each


def test_the_same_config_runs_in_one_process(settings):
    config = load_config(settings, ["distributed.strategy=fsdp"])
    assert len(umbel.train(config).metrics) == 2
