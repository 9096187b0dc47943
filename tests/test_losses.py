"""Each advantage and loss against arithmetic done by hand from its paper's formula."""

import math
from dataclasses import replace

import pytest
import torch

from tests.test_gradients import assert_same_gradient, awkward_groups, make_updater, umbel_gradient
from tests.tiny import make_model, make_policy, make_scored_group
from umbel import InputError
from umbel.config import load_config
from umbel.config.objective import PRESETS, ObjectiveConfig
from umbel.objective.advantages import advantages
from umbel.objective.batch import make_batch
from umbel.objective.listwise import listwise_loss
from umbel.objective.loss import LossInputs, policy_loss

GROUP_STD, BATCH_STD = math.sqrt(3) + 1e-4, math.sqrt(1.7) + 1e-4  # of 0 0 3, and of 0 0 3 2 1


@pytest.mark.parametrize(
    ("baseline", "scale", "first", "second"),
    [
        ("group", "none", [-1, -1, 2], [0.5, -0.5, 0]),
        ("leave_one_out", "none", [0 - 1.5, 0 - 1.5, 3 - 0], [2 - 1, 1 - 2, 0]),
        ("batch", "none", [-1.2, -1.2, 1.8], [0.8, -0.2, 0]),
        ("none", "none", [0, 0, 3], [2, 1, 0]),
        ("group", "group", [a / GROUP_STD for a in (-1, -1, 2)], [0.70701, -0.70701, 0]),
        ("group", "batch", *([a / BATCH_STD for a in g] for g in ((-1, -1, 2), (0.5, -0.5, 0)))),
        (
            "batch",
            "batch",
            *([a / BATCH_STD for a in g] for g in ((-1.2, -1.2, 1.8), (0.8, -0.2, 0))),
        ),
    ],
)
def test_advantages(baseline, scale, first, second):
    found = advantages([[0, 0, 3], [2, 1, None], [None, None]], baseline, scale)
    assert found == [pytest.approx(first), pytest.approx(second, abs=1e-5), [0, 0]]


# One group scored 1 and 0, with completions of two tokens and of one.
RATIOS = [1.5, 0.9, 0.5]
Z = 0.5 / (math.sqrt(0.5) + 1e-4)  # the standardised advantage of the first


def worked(keys, ratios=RATIOS, reference=None, sampler=None, mask=(True, True, True)):
    """The loss, its gradient at the three log-probs, and what is logged."""
    objective = ObjectiveConfig(**keys)
    batch = make_batch([make_scored_group((5,), [(6, 7), (8,)], [1, 0])], objective, 4)
    old, owners = torch.full((3,), -2.0), torch.tensor([0, 0, 1])
    policy = (old + torch.tensor(ratios, dtype=torch.float64).log().float()).requires_grad_()
    tokens = LossInputs(
        policy,
        old,
        torch.tensor(batch.advantages[0])[owners],
        torch.tensor(list(batch.weights.values()))[owners],
        torch.tensor(mask),
        owners,
        reference and policy.detach() + torch.tensor(reference),
        sampler and old - torch.tensor(sampler),
    )
    loss, logged = policy_loss(tokens, objective)
    loss.backward()
    return loss.item(), policy.grad.tolist(), {name: each.item() for name, each in logged.items()}


def gate(ratio, temperature):
    return 4 / temperature / (1 + math.exp(-temperature * (ratio - 1)))


@pytest.mark.parametrize(
    ("algorithm", "loss", "clipped"),
    [
        ("grpo", -((1.2 + 0.9) / 2 - 0.8) * Z / 2, 2),
        ("dr_grpo", -(1.2 + 0.9 - 0.8) * 0.5 / (2 * 4), 2),
        ("dapo", -(1.28 + 0.9 - 0.8) * Z / 3, 2),
        ("gspo", -(1.0004 - 0.9997) * Z / 2, 3),
        ("sapo", -((gate(1.5, 1) + gate(0.9, 1)) / 2 - gate(0.5, 1.05)) * Z / 2, 0),
        ("rloo", -(1.2 * 1 - 0.8 * 1) / 2, 3),  # the products are 1.35 and 0.5
    ],
)
def test_a_presets_loss(algorithm, loss, clipped):
    found, _, logged = worked({"algorithm": algorithm})
    assert (found, logged.get("clipped", 0)) == (pytest.approx(loss, abs=1e-6), clipped)


@pytest.mark.parametrize(
    ("keys", "gradient"),
    [
        ({}, [0, -0.9 * Z / 3, 0]),
        ({"algorithm": "cispo"}, [-1.5 * Z / 3, -0.9 * Z / 3, 0.5 * Z / 3]),
        ({"algorithm": "cispo", "clip_high": 0.2}, [-1.2 * Z / 3, -0.9 * Z / 3, 0.5 * Z / 3]),
        ({"algorithm": "gspo", "clip_high": 0.2}, [-math.sqrt(1.35) * Z / 4] * 2 + [0]),
        ({"algorithm": "rloo", "clip_high": 0.4, "clip_low": 0.6}, [-1.35 / 2] * 2 + [0.5 / 2]),
    ],
)
def test_a_gradient(keys, gradient):
    assert worked(keys)[1] == pytest.approx(gradient, abs=1e-6)


@pytest.mark.parametrize(("weighted", "weights"), [(True, RATIOS), (False, [1, 1, 1])])
def test_the_kl_term(weighted, weights):
    gaps = [0.5, -1.0, 0.0]
    kl = sum(w * (math.exp(gap) - gap - 1) for w, gap in zip(weights, gaps, strict=True))
    loss, _, logged = worked({"beta": 0.1, "weight_kl": weighted}, reference=gaps)
    assert (logged["kl"], loss) == pytest.approx((kl, worked({})[0] + 0.1 * kl / 3))


@pytest.mark.parametrize(
    ("keys", "weights"),
    [
        ({}, [1, 1, 1]),
        ({"correction": "truncate"}, [3, 0.5, 0.25]),
        ({"correction": "mask", "correction_min": 0.3}, [0, 0.5, 0]),
        ({"correction": "mask", "correction_level": "sequence"}, [2, 2, 0.25]),
        (
            {"correction": "truncate", "correction_level": "sequence", "correction_max": 1.5},
            [1.5, 1.5, 0.25],
        ),
    ],
)
def test_the_importance_correction(keys, weights):
    _, gradient, logged = worked(keys, [1, 1, 1], sampler=[math.log(w) for w in (4, 0.5, 0.25)])
    assert gradient == pytest.approx([-w * a / 3 for w, a in zip(weights, (Z, Z, -Z), strict=True)])
    assert logged["sampler_gap"] == pytest.approx(math.log(4 * 2 * 4))


@pytest.mark.parametrize("algorithm", [name for name in PRESETS if name not in ("listwise", "sft")])
def test_a_log_ratio_of_100_at_an_untrained_token_changes_nothing(algorithm):
    keys = {"algorithm": algorithm, "beta": 0.1, "correction": "truncate"}
    mask = True, False, True
    calm = worked(keys, [1.1, 1, 0.9], [0.1, 0, 0.2], [0.1, 0, 0.1], mask)
    assert worked(keys, [1.1, math.exp(100), 0.9], [0.1, 100, 0.2], [0.1, 100, 0.1], mask) == calm
    assert calm[1][1] == 0


def test_the_listwise_loss_in_both_directions():
    likelihoods, scores = torch.tensor([0.2, 0.6]).log(), [2 * math.log(9), 0]  # 1:3 against 9:1
    forward = 0.25 * math.log(0.25 / 0.9) + 0.75 * math.log(0.75 / 0.1)
    reverse = 0.9 * math.log(0.9 / 0.25) + 0.1 * math.log(0.1 / 0.75)
    for direction, expected in (("policy_to_target", forward), ("target_to_policy", reverse)):
        objective = ObjectiveConfig(algorithm="listwise", direction=direction, score_temperature=2)
        assert listwise_loss(likelihoods, scores, objective).item() == pytest.approx(expected)
        assert listwise_loss(likelihoods, [1e20, -1e20], objective).isfinite()


def test_the_divisor_counts_only_trained_tokens():
    group = make_scored_group((5,), [(6, 1), (7, 7, 7), (8, 8, 1), (9,) * 5], range(4), True)
    batch = make_batch([group], ObjectiveConfig(mask_truncated=True), 5)
    assert (batch.weights, batch.parts) == ({(0, 0): 1 / 5, (0, 2): 1 / 5}, [[(0, 0), (0, 2)]])


@pytest.mark.parametrize("algorithm", PRESETS)
def test_every_loss_has_one_gradient_however_the_step_is_cut(algorithm):
    bonus = {} if algorithm == "listwise" else {"entropy_bonus": 0.1}
    objective = ObjectiveConfig(algorithm=algorithm, **bonus)
    policy, _ = make_policy(make_model())
    whole = umbel_gradient(policy, awkward_groups(), objective, pack_tokens=1000)
    for budget in (1, 22, 45):
        found = umbel_gradient(policy, awkward_groups(), objective, pack_tokens=budget)
        assert_same_gradient(found, whole, 2e-5)


@pytest.mark.parametrize("budget", [1, 24, 1000])
@pytest.mark.parametrize("normalized", [False, True])
def test_the_listwise_update_is_the_obvious_one(normalized, budget):
    model, groups, total = make_model(initializer_range=0.05), awkward_groups(), 0
    for group in groups:
        sums, scores = [], [score for score in group.scores if score is not None]
        for each in (
            c for c, s in zip(group.completions, group.scores, strict=True) if s is not None
        ):
            ids = torch.tensor([group.prompt.ids + each.ids])
            logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
            sums.append(logprobs[-len(each.ids) :].sum() / (len(each.ids) if normalized else 1))
        policy, target = torch.stack(sums).log_softmax(0), torch.tensor(scores).log_softmax(0)
        total = total + (policy.exp() * (policy - target)).sum() / len(groups)
    total.backward()
    expected = {name: p.grad.clone() for name, p in model.named_parameters()}
    objective = ObjectiveConfig(algorithm="listwise", length_normalize=normalized)
    policy, _ = make_policy(model)
    assert_same_gradient(umbel_gradient(policy, groups, objective, pack_tokens=budget), expected)
    updater, _ = make_updater(policy, objective, pack_tokens=budget)
    logged = updater.update(make_batch(groups, objective, 12), 1)["loss"]
    assert logged == pytest.approx(total.item(), rel=1e-4)


def test_later_updates_of_a_pass_compare_with_the_weights_that_sampled():
    groups = [replace(group, scores=(1, 0, *group.scores[2:])) for group in awkward_groups()[:4]]
    objective = ObjectiveConfig(updates=2)
    updater, optimizer = make_updater(make_policy(make_model())[0], objective, rate=0.05)
    batch = make_batch(groups, objective, 12)
    assert [sorted({number for number, _ in part}) for part in batch.parts] == [[0, 1], [2, 3]]
    assert updater.update(batch, 1)["clip_ratio"] > 0.05
    assert optimizer.updates == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("objective.sync_every=5", "sync_every has no effect without beta"),
        ("objective.beta=1 objective.sync_alpha=0.5", "without sync_every"),
        (
            "objective.algorithm=sapo objective.clip_high=0.3",
            "clip_high has no effect with the sapo",
        ),
        ("objective.algorithm=listwise objective.scale=none", "scale has no effect"),
        ("objective.length_normalize=true", "only with listwise"),
        ("objective.correction_max=2", "without correction"),
        ("objective.baseline=batch", "spread of zero"),
        ("objective.ratio_cap=1.1", "above 1 . clip_high"),
        ("objective.updates=9", "each of 9 needs a group"),
        ("objective.algorithm=ppo", "'grpo', 'dr_grpo'"),
        ("sampling.max_prompts=20", "without replace_flat"),
        ("rewards=[] sampling.replace_flat=true", "needs sampled groups"),
        ("rewards=[] objective.correction=mask", "needs sampled groups"),
        ("data.max_sequence_tokens=9", "come with the data"),
        ("optimizer.name=sgd optimizer.adam_betas=[0.5,0.5]", "no effect on sgd"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config({"model": "m", "data": "d.jsonl", "rewards": ["number"]}, overrides.split())
