"""Whole runs of every preset and option."""

from pathlib import Path
from statistics import fmean

import pytest
import torch

import umbel
from tests.conftest import PRESETS, letter_share
from tests.test_gradients import awkward_groups, make_updater
from tests.test_training import untimed
from tests.tiny import make_model, make_policy
from umbel.config import load_config
from umbel.config.objective import PRESET_KEYS, ObjectiveConfig
from umbel.objective.batch import make_batch


def gain(run):
    rewards = [line["reward"] for line in run.metrics]
    return fmean(rewards[-3:]) - fmean(rewards[:3])


@pytest.mark.parametrize("algorithm", PRESETS)
def test_every_preset_raises_the_reward(settings, algorithm):
    objective = {"algorithm": algorithm, "iterations": 2}
    if algorithm == "listwise":
        objective |= {"score_temperature": 0.05, "length_normalize": True}
    assert gain(umbel.train(settings, steps=25, objective=objective)) > 0.25


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("adamw_8bit", 1e-2),
        ("adafactor", 0.3),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("lion_8bit", 5e-3), ("rmsprop", 3e-3), ("sgd", 1)]
        ),
    ],
)
def test_every_optimizer_raises_the_reward_and_resumes_exactly(settings, name, rate):
    settings["optimizer"] = {"name": name, "learning_rate": rate}
    whole = umbel.train(settings, steps=30)
    assert gain(whole) > 0.15
    umbel.train(settings, steps=2, output="b")
    assert untimed(umbel.train(settings, steps=5, output="b", resume=True)) == untimed(whole)[:5]


def test_an_optimizers_unknown_option_is_refused_before_the_model_loads(settings):
    with pytest.raises(umbel.InputError, match=r"optimizer\.options.*'momentun'"):
        umbel.train(settings, model="./absent", optimizer={"options": {"momentun": 1}})


def test_the_schedule_counts_updates(settings):
    objective, optimizer = {"iterations": 2, "updates": 2}, {"schedule": "linear"}
    lines = umbel.train(settings, objective=objective, optimizer=optimizer).metrics
    assert [line["learning_rate"] for line in lines] == pytest.approx([6.5e-2 / 8, 2.5e-2 / 8])
    assert all(0 < line["clip_ratio"] < 1 for line in lines)


def test_without_kl_or_a_second_update_each_micro_batch_runs_once():
    policy, _ = make_policy(make_model())
    calls = []
    policy.register_forward_hook(lambda *_: calls.append(1))
    updater, _ = make_updater(policy)
    metrics = updater.update(make_batch(awkward_groups(), ObjectiveConfig(), 12), 1)
    assert (len(calls), updater.reference) == (1, None)
    assert metrics.keys().isdisjoint({"kl", "clip_ratio"})


def test_kl_starts_at_zero_and_a_large_beta_holds_it_down(settings):
    loose, tight = (
        [
            m["kl"]
            for m in umbel.train(settings, steps=20, output=str(b), objective={"beta": b}).metrics
        ]
        for b in (1e-3, 10.0)
    )
    assert loose[0] == tight[0] == 0
    assert fmean(tight[-5:]) < fmean(loose[-5:]) / 5


def test_a_full_sync_brings_the_kl_back_to_zero(settings):
    run = umbel.train(settings, steps=5, objective={"beta": 0.1, "sync_every": 2, "sync_alpha": 1})
    assert [line["kl"] > 1e-6 for line in run.metrics] == [False, True, False, True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sync_mixes_the_policy_into_the_reference_without_rounding(dtype):
    objective = ObjectiveConfig(beta=0.1, sync_every=1, sync_alpha=0.25)
    model = make_model(dtype=dtype, initializer_range=0.05)
    updater, optimizer = make_updater(make_policy(model)[0], objective, rate=1e-4)
    updater.update(make_batch(awkward_groups(), objective, 12), 1)
    now = dict(optimizer.values())["model.norm.weight"]
    assert (now - 1).abs().min() > 9e-5
    mixed = updater.reference.values["model.norm.weight"]
    torch.testing.assert_close(mixed, 0.75 + 0.25 * now.detach(), rtol=0, atol=2e-7)


def test_an_entropy_bonus_keeps_the_entropy_up(settings):
    plain = umbel.train(settings, steps=25).metrics[-1]["entropy"]
    bonus = umbel.train(settings, steps=25, output="b", objective={"entropy_bonus": 1.0})
    assert bonus.metrics[-1]["entropy"] > plain + 0.5


def odd_rows_only(completions, answer):
    return [
        int(a) % 2 * (share + 1e-3 * n)
        for n, (share, a) in enumerate(zip(letter_share(completions), answer, strict=True))
    ]


def test_zero_variance_groups_are_replaced_until_the_step_is_full(settings):
    sampling = {"prompts": 3, "replace_flat": True}
    run = umbel.train(settings, rewards=[odd_rows_only], sampling=sampling, data={"shuffle": False})
    assert [group["row"]["answer"] for group in run.completions] == list("135713")
    assert [(m["flat_groups"], m["replaced_groups"]) for m in run.metrics] == [(0, 3), (0, 3)]
    trained = fmean(each["score"] for group in run.completions[:3] for each in group["completions"])
    assert run.metrics[0]["reward"] == pytest.approx(trained / 2)  # of all that was sampled


def test_replacing_stops_at_its_limit(settings):
    sampling = {"replace_flat": True, "max_prompts": 5}
    run = umbel.train(settings, rewards=[lambda completion: 0], sampling=sampling)
    assert [(m["flat_groups"], m["replaced_groups"]) for m in run.metrics] == [(1, 3), (1, 3)]


def test_all_cut_off_and_masked_gives_no_gradient_and_a_warning(settings, capsys):
    objective = {"mask_truncated": True, "beta": 0.1}
    (line,) = umbel.train(
        settings, steps=1, sampling={"max_tokens": 2}, objective=objective
    ).metrics
    assert (line["truncated"], line["grad_norm"], line["loss"], line["kl"]) == (1, 0, 0, 0)
    assert "length limit of 2 tokens" in capsys.readouterr().out


@pytest.mark.parametrize("sampling", [{"temperature": 1.5}, {"top_p": 0.8}, {"top_k": 5}])
def test_sampler_and_trainer_agree_after_large_updates(settings, sampling):
    run = umbel.train(settings, steps=4, sampling=sampling, objective={"correction": "mask"})
    assert all(line["sampler_gap"] < 1e-4 and line["corrected"] == 0 for line in run.metrics)


def test_another_preset_replaces_the_one_that_a_stored_config_spells_out(settings):
    stored = umbel.train(settings, objective={"clip_low": 0.1}).path / "config.toml"
    overrides = ["objective.algorithm=dr_grpo", "data.train=a.jsonl", "rewards.0.use=number"]
    objective = load_config(stored, overrides).objective
    assert objective == ObjectiveConfig(algorithm="dr_grpo", clip_low=0.1)


def test_the_manuals_table_of_presets_is_the_codes():
    page = (Path(__file__).parents[1] / "docs/objectives.md").read_text()
    for name in PRESETS.keys() - {"listwise", "sapo"}:
        cells = [
            f"{v:g}" if isinstance(v := PRESETS[name][key], float) else v for key in PRESET_KEYS
        ]
        assert f"| `{name}` | {' | '.join(cells)} |" in page
