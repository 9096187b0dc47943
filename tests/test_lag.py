"""With `sampling.lag`, the next step is sampled during the update, whatever the timing."""

import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import tomli_w
import torch
from transformers import AutoModelForCausalLM

import umbel
from tests.conftest import letter_share
from tests.fake_vllm import FakeVllm
from tests.ranks import Game
from tests.test_image_features import Camera
from tests.test_images import keys_for, records_of
from tests.test_resume import assert_same_run, interrupted
from tests.test_training import with_held_out
from tests.test_vllm import served, steps
from umbel import InputError
from umbel.groups import RolloutBatch
from umbel.monitoring.report.contents import run_contents
from umbel.rollouts.recording import Recorder, Replay
from umbel.rollouts.rollout import Rollout
from umbel.training.update import Updater

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def keys(settings):
    with FakeVllm(settings["model"]) as server:
        keys = served(settings, server) | {"steps": 4}
        keys["sampling"]["lag"] = 1
        yield keys


def test_a_step_is_sampled_from_the_weights_that_the_one_before_began_with(keys):
    weights, records = [], []

    class Keep(umbel.Listener):
        def on_start(self, control):
            self.model = control.model
            weights.append({k: v.clone() for k, v in self.model.state_dict().items()})

        def on_record(self, record):
            records.append(record)
            weights.append({k: v.clone() for k, v in self.model.state_dict().items()})

    run, model = (
        umbel.train(keys, listeners=[Keep()]),
        AutoModelForCausalLM.from_pretrained(keys["model"]),
    )
    assert [line["weights_step"] for line in run.completions[::2]] == [0, 0, 1, 2]
    assert [line["lag"] for line in run.metrics] == [0, 1, 1, 1]
    for group in (group for record in records for group in record.groups):
        model.load_state_dict(weights[group.weights_step])
        ids = torch.tensor([group.prompt.ids + (each := group.completions[0]).ids])
        logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        own = logprobs[-len(each.ids) :, 0].tolist()
        assert each.sampler_logprobs == pytest.approx(own, abs=1e-4)
    gaps = [line["sampler_gap"] for line in run.metrics]
    assert gaps[0] < 1e-4 < 1e-2 < min(gaps[1:])


def test_the_next_steps_rewards_run_during_the_update(keys, monkeypatch):
    both, update = threading.Barrier(2, timeout=30), Updater.update

    def reward(completions, trainer_state):
        if trainer_state.global_step:
            both.wait()
        return letter_share(completions)

    def waiting(updater, batch, step, *more):
        if step < keys["steps"]:
            both.wait()
        return update(updater, batch, step, *more)

    monkeypatch.setattr(Updater, "update", waiting)
    assert len(umbel.train(keys | {"rewards": [reward]}).metrics) == 4


@pytest.mark.parametrize(
    "changes",
    [
        {"lora": {"rank": 2}, "evaluation": {"every": 2}},
        {
            "environment": {"use": Game, "max_turns": 2, "max_turn_tokens": 2},
            "sampling": {"max_tokens": 40},
        },
        {"data": {"curriculum": True}, "sampling": {"replace_flat": True, "max_tokens": 1}},
    ],
    ids=["lora", "episodes", "dynamic sampling and a curriculum"],
)
def test_it_resumes_exactly(keys, changes):
    keys = with_held_out(keys)
    whole = umbel.train(keys, output="whole", **changes)
    interrupted(keys, 2, "updating", **changes)
    assert_same_run(umbel.train(keys, resume=True, **changes), whole)


@pytest.mark.parametrize("kills", [3, pytest.param(10, marks=pytest.mark.slow)])
def test_sigkills_change_no_bit(keys, kills):
    Path("r.py").write_text("def f(completion): return sum(map(str.islower, completion))")
    keys |= {"rewards": ["r.py:f"], "steps": 3 * kills + 3, "checkpoint": {"every": 1}}
    Path("c.toml").write_text(tomli_w.dumps(keys | {"optimizer": {"learning_rate": 2e-3}}))
    command = [sys.executable, Path(__file__).with_name("killing.py"), "c.toml", "run", str(kills)]
    subprocess.run(command, stdout=subprocess.PIPE, check=True)
    assert_same_run(umbel.Run("run"), umbel.Run("whole"))


def test_groups_that_wait_are_sampled_again_if_the_rewards_have_changed(keys):
    interrupted(keys, 2)
    run = umbel.train(keys | {"rewards": [lambda completion: len(completion) + 5]}, resume=True)
    assert [line["lag"] for line in run.metrics] == [0, 1, 0, 1]
    assert run.metrics[2]["reward"] >= 5


def test_a_reward_that_fails_ahead_loses_no_finished_step(keys):
    def reward(completions, trainer_state):
        return letter_share(completions) if trainer_state.global_step < 2 else 1 / 0

    with pytest.raises(InputError, match="ZeroDivisionError"):
        umbel.train(keys | {"rewards": [reward]})
    assert len(steps(umbel.Run("run"))) == 2 and Path("run/checkpoints/step-2").exists()


def test_a_recording_of_episodes_with_images_comes_back_whole_from_json():
    compared = []

    class Recording(Rollout):
        def __init__(self, parts):
            self.default = parts.default

        def run(self, requests, settings, state):
            batch = self.default.run(requests, settings, state)
            recorder = Recorder(Given(batch))
            recorder.run(requests, settings, state)
            stored = json.loads(json.dumps(recorder.recording, sort_keys=True))
            compared.append((Replay(stored, None).run(requests, settings, state), batch))
            return batch

    class Given:
        def __init__(self, batch: RolloutBatch):
            self.run = lambda *_: batch

    keys = keys_for("idefics3", [{"prompt": "Look."}])
    keys["environment"] = {
        "use": Camera,
        "max_turns": 3,
        "max_turn_tokens": 2,
        "rollout": Recording,
    }
    records_of(keys, sampling={"max_tokens": 400})
    ((found, expected),) = compared
    assert found == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sampling": {"engine": "builtin"}}, "only vLLM can sample during an update"),
        ({"sampling": {"top_p": 0.9}}, "correction is off with sampling.top_p"),
        ({"objective": {"correction": "none"}}, "need the importance correction"),
        ({"environment": {"use": Game, "threads": False}}, "environment.threads = true"),
        ({"sampling": {"lag": 2}}, "sampling.lag"),
    ],
)
def test_a_lag_that_cannot_be_right_is_refused(keys, changes, message):
    with pytest.raises(InputError, match=message):
        umbel.train(keys, **changes)


def test_a_stored_checkpoint_with_sources_a_curriculum_and_waiting_groups_resumes():
    for name in ("checkpoint-1", "checkpoint-1-project"):
        shutil.rmtree("run", ignore_errors=True)  # only the first one's model and rows are needed
        shutil.copytree(Path(__file__).parent / "stored" / name, ".", dirs_exist_ok=True)
    assert run_contents(Path("run"))["unsolved"]["count"] == 2
    with FakeVllm("model") as server:
        run = umbel.train("run/config.toml", vllm={"url": server.url}, resume=True)
    # From that release's unbroken run.
    assert [line["lag"] for line in run.metrics] == [0] + [1] * 7
    assert [line["curriculum_skipped"] for line in run.metrics] == [0, 0, 4, 0, 8, 0, 16, 0]
    assert run.metrics[-1]["grad_norm"] == pytest.approx(0.02901, rel=2e-3)
