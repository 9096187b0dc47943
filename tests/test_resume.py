"""Nothing is lost, and a resumed run is the unbroken one."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w
import torch
from safetensors.torch import load_file

import umbel
from tests.conftest import letter_share, saved_model
from tests.test_training import untimed, with_held_out
from tests.tiny import CHAT_TEMPLATE, make_model, make_tokenizer
from umbel import InputError
from umbel.errors import TrainingError
from umbel.model.policy import Policy

SYNCED = {"beta": 0.05, "sync_every": 3, "iterations": 2}


def final(run):
    files = [*(run.path / "final").glob("*.safetensors")]
    assert files
    return {name: each for file in files for name, each in load_file(file).items()}


def assert_same_run(found, expected):
    assert untimed(found) == untimed(expected)
    assert (found.completions, found.findings) == (expected.completions, expected.findings)
    torch.testing.assert_close(final(found), final(expected), rtol=0, atol=0)


def kept():
    return sorted(path.name for path in Path("run/checkpoints").iterdir())


class Interrupt(umbel.Listener):
    def __init__(self, step, activity="sampling"):
        self.step, self.activity, self.done = step, activity, 0

    def on_record(self, record):
        self.done = record.step

    def on_activity(self, activity):
        if (self.done, activity) == (self.step, self.activity):
            raise KeyboardInterrupt


def interrupted(settings, *when, **keys):
    with pytest.raises(KeyboardInterrupt):
        umbel.train(settings, listeners=[Interrupt(*when)], **keys)


@pytest.mark.parametrize(
    ("kills", "lora"),
    [(4, False), *(pytest.param(20, lora, marks=pytest.mark.slow) for lora in (False, True))],
)
def test_sigkills_change_no_bit(settings, kills, lora):
    Path("r.py").write_text("def f(completion): return sum(map(str.islower, completion))")
    keys = with_held_out(
        settings, rewards=["r.py:f"], steps=4 * kills + 10, objective=SYNCED, lora=lora
    )
    keys |= {"checkpoint": {"every": 2}, "evaluation": {"every": 4}}
    keys["optimizer"] = {"learning_rate": 2e-3, "schedule": "cosine", "warmup_steps": 3}
    Path("c.toml").write_text(tomli_w.dumps(keys))
    command = [sys.executable, Path(__file__).with_name("killing.py"), "c.toml", "run", str(kills)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(printed)["during_saves"] >= kills // 10
    assert_same_run(umbel.Run("run"), umbel.Run("whole"))
    assert not [name for name in kept() if name.startswith(".")]


@pytest.mark.parametrize(
    ("when", "changes"),
    [
        ((2,), {}),  # the end of an epoch
        ((3,), {"dtype": "bfloat16", "objective": SYNCED}),
        ((2, "evaluating"), {"objective": {"beta": 0.1}}),
        ((1, "updating"), {"dtype": "float16", "lora": {"dora": True}}),
    ],
)
def test_an_interrupted_run_goes_on_as_the_unbroken_one(settings, when, changes):
    keys = with_held_out(settings, steps=None, epochs=2, evaluation={"every": 2}, **changes)
    keys["sampling"]["prompts"] = 4
    interrupted(keys, *when)
    assert f"step-{when[0]}" in kept()
    assert_same_run(umbel.train(keys, resume=True), umbel.train(keys, output="whole"))


def test_a_signal_between_a_steps_updates_waits_for_its_end(settings, monkeypatch):
    keys, calls, forward = (
        settings | {"objective": {"iterations": 3}, "steps": 3},
        [],
        Policy.forward,
    )

    def signalling(self, micro_batch, *args, **kwargs):
        calls.append(torch.is_grad_enabled() and len(micro_batch.samples) > 3)
        if calls[-1] and sum(calls) == 5:
            signal.raise_signal(signal.SIGTERM)
        return forward(self, micro_batch, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Policy, "forward", signalling)
        umbel.train(keys)
    assert kept() == ["step-2"]
    assert_same_run(umbel.train(keys, resume=True), umbel.train(keys, output="whole"))


def test_a_reward_that_fails_mid_run_leaves_a_checkpoint(settings):
    def breaks(completions, trainer_state):
        return letter_share(completions) if trainer_state.global_step < 2 else 1 / 0

    keys = settings | {"steps": 4, "rewards": [{"use": letter_share, "name": "r"}]}
    with pytest.raises(InputError, match="ZeroDivisionError"):
        umbel.train(keys, rewards=[{"use": breaks, "name": "r"}])
    assert_same_run(umbel.train(keys, resume=True), umbel.train(keys, output="whole"))


def test_a_model_object_that_was_trained_in_place_resumes_with_its_reference(settings):
    def keys():
        model = {"path": make_model(initializer_range=0.02), "tokenizer": make_tokenizer()}
        return settings | {"model": model, "steps": 4, "objective": {"beta": 0.1}}

    interrupted(same := keys(), 2)
    assert_same_run(umbel.train(same, resume=True), umbel.train(keys(), output="whole"))


def test_one_line_starts_goes_on_and_finishes_and_shows_what_changed(settings, capsys):
    first = untimed(umbel.train(settings, resume=True))
    assert untimed(umbel.train(settings, resume=True)) == first
    assert "config has changed" not in capsys.readouterr().out
    run = umbel.train(settings, resume=True, steps=3, optimizer={"learning_rate": 0.5})
    assert [(m["step"], m["learning_rate"]) for m in run.metrics] == [
        (1, 0.01),
        (2, 0.01),
        (3, 0.5),
    ]
    printed = capsys.readouterr().out
    assert "steps: 2 -> 3" in printed
    assert "optimizer.learning_rate: 0.01 -> 0.5" in printed


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"steps": 1}, "has done 2"),
        ({"optimizer": {"name": "sgd"}}, "is of adamw"),
        ({"lora": {}}, "does not fit"),
        ({"model": "other"}, "its weights are not those"),
        ({"output": None}, "no folder is named"),
        ({"overwrite": True}, "Choose one"),
    ],
)
def test_what_cannot_be_resumed_is_refused_and_the_run_is_untouched(settings, keys, message):
    saved_model(Path("other"))
    before = untimed(umbel.train(settings))
    with pytest.raises(InputError, match=message):
        umbel.train(settings, resume=True, **keys)
    assert (untimed(umbel.Run("run")), kept()) == (before, ["step-2"])


def test_changed_data_is_noticed(settings, capsys):
    umbel.train(settings)
    settings["data"]["train"][5]["answer"] = "changed"
    umbel.train(settings, resume=True, steps=3)
    assert "training data has changed" in capsys.readouterr().out


def test_a_run_without_checkpoints_is_never_replaced_by_resuming(settings):
    umbel.train(settings, checkpoint={"keep": 0})
    assert not Path("run/checkpoints").exists()
    with pytest.raises(InputError, match="no checkpoint to go on from"):
        umbel.train(settings, resume=True)


def test_a_templates_date_holds_across_a_resume(settings):
    template = "{{ strftime_now('%H:%M:%S.%f') }}" + CHAT_TEMPLATE
    texts = set()

    def notes(completion, prompt_text):
        texts.add(prompt_text[:15])
        return len(completion)

    keys = {"rewards": [notes], "data": {"chat_template": template}}
    umbel.train(settings, **keys)
    umbel.train(settings, resume=True, steps=3, **keys)
    assert len(texts) == 1


def by_step(*values):
    def reward(completions, trainer_state, held_out):
        return (
            [values[trainer_state.global_step]] * len(completions)
            if held_out[0]
            else letter_share(completions)
        )

    return reward


def scripted(settings, *values, **keys):
    data = {"train": [{"prompt": "a", "held_out": 0}], "eval": [{"prompt": "b", "held_out": 1}]}
    steps, rewards = len(values) - 1, [by_step(*values)]
    return (
        settings
        | {"data": data, "steps": steps, "rewards": rewards, "evaluation": {"every": 1}}
        | keys
    )


def test_the_best_checkpoint_outlives_the_newest(settings):
    umbel.train(scripted(settings, 0.0, 0.2, 0.9, 0.4, 0.1, checkpoint={"keep": 1, "every": 1}))
    assert kept() == ["step-2", "step-4"]


def test_the_best_may_be_by_another_metric_and_is_saved_though_none_is_due(settings):
    keys = scripted(settings, 0.5, 0.2, 0.9, 0.4, checkpoint={"keep": 1})
    umbel.train(keys, evaluation={"metric": "greedy", "lower_is_better": True})
    assert kept() == ["step-1", "step-3"]
    with pytest.raises(InputError, match="Did you mean 'eval/greedy'"):
        umbel.train(keys, output="b", evaluation={"metric": "gredy"})


def test_patience_stops_a_run_and_is_counted_across_a_resume(settings, capsys):
    keys = scripted(settings, 0.0, 0.5, 0.4, 0.5, 0.9, 0.9, evaluation={"every": 1, "patience": 2})
    interrupted(keys, 2)
    for _ in range(2):
        assert umbel.train(keys, resume=True).metrics[-1]["step"] == 3
    assert "Stopping early: eval/reward did not improve in 2" in capsys.readouterr().out


def test_checkpoints_come_by_the_clock_too(settings):
    umbel.train(settings, steps=4, checkpoint={"every_minutes": 1e-9, "keep": 3})
    assert kept() == ["step-2", "step-3", "step-4"]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights-1.safetensors", flip_a_bit),
        ("optimizer-1.safetensors", lambda path: os.truncate(path, 100)),
        ("optimizer-1.safetensors", Path.unlink),
        (
            "state.json",
            lambda path: path.write_text(
                path.read_text().replace('"position": 6', '"position": 7')
            ),
        ),
        ("state.json", lambda path: path.write_text("")),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(settings, capsys, name, damage):
    keys = settings | {"steps": 5, "checkpoint": {"every": 1}}
    interrupted(keys, 3)
    damage(Path("run/checkpoints/step-3", name))
    assert_same_run(umbel.train(keys, resume=True), umbel.train(keys, output="whole"))
    assert f"step-3 is damaged: {name}" in capsys.readouterr().out


def test_with_no_whole_checkpoint_nothing_is_replaced(settings):
    umbel.train(settings)
    flip_a_bit(Path("run/checkpoints/step-2/weights-1.safetensors"))
    with pytest.raises(InputError, match="No older checkpoint is whole"):
        umbel.train(settings, resume=True)
    assert kept() == ["step-2"]


def test_a_torn_last_line_is_reported_and_removed(settings, capsys):
    keys = settings | {"steps": 4}
    interrupted(keys, 2)
    for name in ("metrics.jsonl", "completions.jsonl"):
        with Path("run", name).open("a") as file:
            file.write('{"step": 3, "rew')
    assert len(umbel.Run("run").metrics) == 2
    assert_same_run(umbel.train(keys, resume=True), umbel.train(keys, output="whole"))
    assert "metrics.jsonl was torn" in capsys.readouterr().out


@pytest.mark.parametrize(("room", "place"), [(90_000, "step-3"), (2000, "completions.jsonl")])
def test_a_disk_that_takes_no_more_gets_a_message_and_the_run_resumes(settings, room, place):
    keys, limits = (
        settings | {"steps": 5, "checkpoint": {"every": 1}},
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )

    class Fill(umbel.Listener):
        def on_checkpoint(self, step, path):
            if step == 2:
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))

    try:
        with pytest.raises(TrainingError, match=f"{place}.*The disk is full"):
            umbel.train(keys, listeners=[Fill()])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert kept() == ["step-1", "step-2"]
    assert_same_run(umbel.train(keys, resume=True), umbel.train(keys, output="whole"))


def test_a_checkpoint_holds_only_safetensors_and_text(settings):
    umbel.train(settings, lora={}, objective={"beta": 0.1}, optimizer={"name": "adamw_8bit"})
    files = list(Path("run/checkpoints/step-2").iterdir())
    assert {file.suffix for file in files} == {".safetensors", ".json", ".toml"}
    state = Path("run/checkpoints/step-2/state.json")
    state.write_text(state.read_text().replace('"format_version": 1', '"format_version": 3'))
    with pytest.raises(InputError, match="Upgrade umbel"):
        umbel.train(settings, resume=True)


def test_overwriting_removes_the_old_runs_checkpoints_and_nobody_elses(settings):
    umbel.train(settings, steps=3)
    Path("run/checkpoints/mine.txt").touch()
    umbel.train(settings, overwrite=True)
    assert kept() == ["mine.txt", "step-2"]
    shutil.copytree("run/checkpoints", "other/checkpoints")
    with pytest.raises(InputError, match="which no run wrote"):
        umbel.train(settings, output="other", overwrite=True)


def test_running_out_of_memory_mid_backward_shrinks_the_micro_batch_and_changes_only_rounding(
    settings, capsys
):
    def keys(output):
        model = {"path": make_model(initializer_range=0.02), "tokenizer": make_tokenizer()}
        return settings | {"model": model, "output": output}

    def too_big(grad):
        if grad.shape[1] > 40:
            torch.empty(2**60, dtype=torch.uint8)

    def watch(_module, _inputs, output):
        if output.requires_grad:
            output.register_hook(too_big)
        elif len(output) > 4:  # rows being sampled
            torch.empty(2**60, dtype=torch.uint8)

    tight = keys("tight")
    tight["model"]["path"].model.layers[0].mlp.register_forward_hook(watch)
    found, expected = umbel.train(tight).metrics, umbel.train(keys("roomy")).metrics
    for key in ("reward", "grad_norm"):
        assert [m[key] for m in found] == pytest.approx([m[key] for m in expected], rel=1e-3)
    printed = capsys.readouterr().out
    assert "Going on with micro-batches of" in printed
    assert "Going on sampling 4 completions at a time" in printed


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_goes_on_as_its_release_did(version, capsys):
    """The second is of the same run, on two processes under FSDP."""
    stored = Path(__file__).parent / "stored"
    shutil.copytree(stored / "checkpoint-1", ".", dirs_exist_ok=True, ignore=lambda *_: ["run"])
    shutil.copytree(stored / f"checkpoint-{version}/run", "run")
    assert f'"format_version": {version}' in Path("run/checkpoints/step-2/state.json").read_text()
    run = umbel.train("run/config.toml", steps=4, resume=True)
    # From that release's unbroken run. Step 4 depends on the optimizer's and the reference's state.
    unbroken = {
        "grad_norm": [0.62559, 0.43337, 0.65257, 0.47393],
        "kl": [0, 5.1336e-4, 6.3189e-4, 4.3268e-4],
    }
    for key, expected in unbroken.items():
        assert [line[key] for line in run.metrics] == pytest.approx(expected, rel=2e-3)
    assert [finding["kind"] for finding in run.findings] == ["cut_off"]
    printed = capsys.readouterr().out  # keys that are newer than it are no change
    assert "steps: 2 -> 4" in printed and "unset ->" not in printed
