"""An advantage or a loss of the user's own."""

import re
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch

import umbel
from tests.test_docs import text_of
from tests.test_resume import assert_same_run, final, interrupted
from umbel import InputError
from umbel.objective import surrogates

SGD = {"name": "sgd", "learning_rate": 0.3, "max_grad_norm": 0}
_numbers = count()


def trained(settings, objective, **more):
    keys = {"optimizer": SGD, "objective": objective, "output": f"run{next(_numbers)}"}
    return umbel.train(settings | keys | more)


def assert_same_weights(first, second):
    torch.testing.assert_close(final(first), final(second), rtol=1e-4, atol=2e-6)


def standardised(scores):
    return (scores - scores.mean()) / (scores.std(ddof=1) + 1e-4)


@pytest.mark.parametrize(
    ("builtin", "own"),
    [
        ({}, {"advantage": standardised}),
        ({"scale": "none"}, {"advantage": lambda scores: scores - scores.mean()}),
        ({"beta": 0.1}, {"loss": surrogates.clipped, "beta": 0.1}),
        ({"algorithm": "gspo"}, {"algorithm": "gspo", "loss": surrogates.clipped}),
        ({"algorithm": "cispo"}, {"algorithm": "cispo", "loss": surrogates.cispo}),
        ({"algorithm": "sapo"}, {"algorithm": "sapo", "loss": surrogates.sapo}),
    ],
)
def test_a_builtin_given_as_ones_own_trains_the_same(settings, builtin, own):
    more = {"iterations": 2}
    assert_same_weights(trained(settings, own | more), trained(settings, builtin | more))


def test_entropy_and_the_reference_reach_a_loss_also_where_the_advantage_is_zero(settings):
    def loss(policy_logprobs, ratio, advantages, reference_logprobs, entropy):
        gap = reference_logprobs - policy_logprobs
        return ratio * (0.5 * (gap.exp() - gap - 1) - advantages) - 0.2 * entropy, {"gap": gap}

    def half_flat(completion, answer):
        return len(set(completion)) * (int(answer) % 2)

    keys = {"rewards": [half_flat], "data": settings["data"] | {"shuffle": False}, "steps": 3}
    run = trained(settings, {"loss": loss}, **keys)
    assert_same_weights(run, trained(settings, {"beta": 0.5, "entropy_bonus": 0.2}, **keys))
    assert run.metrics[0]["flat_groups"] == 0.5
    assert run.metrics[0]["loss/gap"] == pytest.approx(0, abs=1e-6) != run.metrics[2]["loss/gap"]


def test_a_loss_that_mixes_its_tokens_does_not_depend_on_how_the_step_is_cut(settings):
    def loss(policy_logprobs, advantages):
        return -advantages * policy_logprobs * policy_logprobs.detach().softmax(0)

    cut = trained(settings, {"loss": loss}, memory={"pack_tokens": 1})
    assert_same_weights(cut, trained(settings, {"loss": loss}))


def test_an_advantage_gets_what_it_names_of_the_scored_completions(settings):
    calls, advantages = [], []

    def advantage(scores, lengths, rewards, completions, row, step, batch_scores, shift):
        calls.append(locals())
        return lengths + shift

    def all_but_first(completions):
        return [len(text) if n % 4 else None for n, text in enumerate(completions)]

    objective = {"advantage": advantage, "options": {"shift": 0.5}}
    run = trained(settings, objective, rewards=[all_but_first], steps=1)
    for call, group in zip(calls, run.completions, strict=True):
        kept = group["completions"][1:]
        assert call["completions"] == [each["text"] for each in kept]
        assert (
            [*call["scores"]] == [*call["rewards"]["all_but_first"]] == [c["score"] for c in kept]
        )
        assert (call["row"], call["step"], len(call["batch_scores"])) == (group["row"], 1, 6)
        advantages = [each["advantage"] for each in group["completions"]]
        assert advantages == [0, *(call["lengths"] + 0.5)]
    assert advantages


@pytest.fixture
def gmpo():
    code = re.search(r"```python\n(.*?def gmpo.*?)```", text_of("docs/objectives.md"), re.S)[1]
    assert len(code.splitlines()) < 15
    Path("losses.py").write_text(code)
    exec(code, names := {})
    return names["gmpo"]


@pytest.mark.parametrize("advantage", [1.5, -0.5])
def test_the_manuals_loss_is_the_papers_formula(gmpo, advantage):
    """Zhao et al. 2025, equation 4, with the product written out."""
    now = torch.tensor([-1.0, -2.0, -0.3, -1.5], requires_grad=True)
    old = torch.tensor([-1.7, -1.9, -0.4, -0.8])
    ratio = (now - old).exp()
    gains = torch.minimum(ratio * advantage, ratio.clamp(np.exp(-0.4), np.exp(0.4)) * advantage)
    expected = -np.sign(advantage) * gains.abs().prod() ** (1 / 4)
    found = gmpo(now, old, torch.full((4,), advantage)).mean()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, now) for each in (found, expected)))


def test_the_manuals_loss_learns_from_a_file_and_resumes_exactly(settings, gmpo):
    objective = {"loss": "losses.py:gmpo", "average": "sequence", "iterations": 2}
    keys = settings | {"objective": objective | {"skip_zero_advantage": True}, "steps": 12}
    whole = umbel.train(keys, output="whole")
    assert whole.metrics[-1]["reward"] > whole.metrics[0]["reward"] + 0.2
    interrupted(keys, 3)
    assert_same_run(umbel.train(keys, resume=True), whole)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ({"loss": lambda ratio: ratio.mean()}, r"shape \[\] as loss, for 5 tokens"),
        ({"loss": lambda advantages: advantages}, "has no gradient"),
        ({"loss": lambda ratio: ratio * next(_numbers)}, "depend on how a step is cut"),
        ({"loss": lambda ratio: ratio * torch.rand(1)}, "draw nothing random"),
        ({"loss": lambda policy_logprob: 0}, "Did you mean 'policy_logprobs'"),
        ({"loss": lambda ratio: ratio.no_such}, "(?s)raised an error.*no_such"),
        ({"loss": lambda ratio: ratio, "skip_zero_advantage": True}, "skipping would lose"),
        ({"loss": lambda ratio: ratio, "clip_low": 0.1}, "clip_low: it has no effect"),
        ({"loss": lambda ratio: ratio, "options": {"size": 1}}, "options.size: no function"),
        ({"advantage": lambda scores: scores[1:]}, "a finite number for each score"),
        ({"advantage": lambda scores: scores / 0}, "a finite number for each score"),
        ({"advantage": lambda scores: scores + next(_numbers)}, "other numbers when called again"),
        ({"advantage": standardised, "baseline": "batch"}, "baseline"),
    ],
)
def test_a_function_that_cannot_train_is_refused_before_the_model_is_read(
    settings, objective, message
):
    with pytest.raises(InputError, match=message):
        umbel.train(settings, model="./no-such-model", objective=objective)
