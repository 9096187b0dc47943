from statistics import fmean

import numpy as np
import pytest

import umbel
from tests.conftest import letter_share
from tests.test_training import with_held_out
from umbel.monitoring.intervals import change, estimate

TRIALS = 2000  # the share that is covered is then known to about half a point


def right_or_wrong(a, b, samples=4):
    """Prompts differ in difficulty as Beta(a, b) does. Gives the scores, and their true mean."""
    return lambda draw, n: (draw.random((n, samples)) < draw.beta(a, b, (n, 1)), a / (a + b))


SCORES = {
    "even": right_or_wrong(1, 1),
    "all or nothing": right_or_wrong(0.2, 0.3),
    "rare": right_or_wrong(0.3, 4),
    "nearly solved": right_or_wrong(4, 0.4),
    "greedy": right_or_wrong(1, 3, samples=1),
    "graded": lambda draw, n: (draw.beta(2, 5, (n, 1)) * draw.random((n, 4)), 1 / 7),
    "unbounded": lambda draw, n: (draw.normal(3, 2, (n, 1)) + draw.normal(size=(n, 4)), 3),
    "skewed": lambda draw, n: (draw.exponential(1, (n, 1)) * draw.exponential(2, (n, 4)), 2),
}


@pytest.mark.parametrize("prompts", [64, 256])
@pytest.mark.parametrize("name", SCORES)
def test_intervals_cover_the_true_mean_93_to_97_times_in_100(name, prompts):
    draw, covered = np.random.default_rng(0), []
    for _ in range(TRIALS):
        scores, truth = SCORES[name](draw, prompts)
        found = estimate(scores.astype(float).tolist())
        covered.append(found.low <= truth <= found.high)
    assert 0.93 <= fmean(covered) <= 0.97


@pytest.mark.parametrize("prompts", [32, 128])
@pytest.mark.parametrize("gain", [0, 0.3])
def test_paired_intervals_cover_the_true_change_as_often(gain, prompts):
    draw, covered = np.random.default_rng(0), []
    for _ in range(TRIALS):
        chance = draw.beta(0.5, 1, (prompts, 1))  # its mean is a third
        before, after = (
            draw.random((prompts, 4)) < p for p in (chance, chance + gain * (1 - chance))
        )
        found = change(before.astype(float).tolist(), after.astype(float).tolist())
        covered.append(found.low <= gain * 2 / 3 <= found.high)
    assert 0.93 <= fmean(covered) <= 0.97


def test_pairing_sees_a_gain_that_the_prompts_spread_would_hide():
    before = [[n / 10] for n in range(10)]
    after = [[value + 0.02 + 0.001 * (n % 2)] for n, (value,) in enumerate(before)]
    assert estimate(after).low < estimate(before).mean
    half = 2.262157 * np.std([0, 0.001] * 5, ddof=1) / 10**0.5  # Student's t with 9 degrees
    assert change(before, after) == pytest.approx((0.0205, 0.0205 - half, 0.0205 + half))


def test_few_or_missing_values_claim_no_more_than_they_show():
    assert estimate([[], []]) == (None, None, None)
    assert estimate([[1.0, 0.0], []]) == (0.5, None, None)
    assert estimate([[0.0]] * 20).high > 0.15
    assert estimate([[1.0, 1.0, 1.0], [0.0], []]).mean == 0.75


def test_an_evaluation_reports_each_reward_pass_at_k_and_greedy(settings):
    def first_is_low(completion_ids):
        return [float(ids[0] < 100) for ids in completion_ids]

    keys = with_held_out(settings, rewards=[{"use": letter_share, "weight": 0.5}, first_is_low])
    run = umbel.train(keys)
    line, groups = run.metrics[-1], run.completions[-3:]
    passes = [[each["rewards"]["first_is_low"] for each in g["completions"]] for g in groups]
    assert line["eval/pass@1"] == line["eval/rewards/first_is_low"] == fmean(sum(passes, []))  # noqa: RUF017
    assert line["eval/pass@4"] == fmean(map(max, passes)) > line["eval/pass@1"]
    assert line["eval/greedy"] == fmean(group["greedy"]["score"] for group in groups)
    assert groups[0]["greedy"]["text"] == run.sample(groups[0]["prompt"])
    assert line["eval/change"] == pytest.approx(line["eval/reward"] - run.metrics[0]["eval/reward"])
    assert line["eval/low/reward"] < line["eval/reward"] < line["eval/high/reward"]


def test_no_change_is_called_noise(settings, capsys):
    umbel.train(with_held_out(settings), optimizer={"learning_rate": 0})
    assert "within noise" in capsys.readouterr().out


def test_held_out_prompts_that_are_trained_on_are_reported_once(settings, capsys):
    umbel.train(settings, data={"eval": ["new", " Say  3"]}, steps=4)
    printed = capsys.readouterr().out
    assert printed.count("also occur in training") == 1
    assert "1 of the 2 held-out prompts" in printed
    assert "data.eval[1] is data.train[3]" in printed


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"evaluation": {"patience": 2}}, "nothing is held out"),
        ({"scoring": {"main": "letters"}}, "Did you mean 'letter_share'"),
        ({"listeners": [print]}, "umbel.Listener"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(settings, keys, message):
    with pytest.raises(umbel.InputError, match=message):
        umbel.train(settings, **keys)


def test_equal_scores_whose_sums_round_differently_have_no_interval():
    assert estimate([[-0.1] * 3, [-0.1] * 7, []]) == pytest.approx((-0.1,) * 3)
