import math
from types import SimpleNamespace

import pytest
import torch
from transformers import get_scheduler

from tests.test_gradients import make_updater
from tests.tiny import make_model, make_policy, make_scored_group
from umbel.config.schema import ObjectiveConfig, OptimizerConfig
from umbel.distributed.replicas import Replicas
from umbel.distributed.world import World
from umbel.errors import TrainingError
from umbel.model.network import Network
from umbel.model.plan import ExecutionPlan
from umbel.objective.advantages import group_advantages
from umbel.objective.batch import make_batch
from umbel.training.optimizer import Optimizer
from umbel.training.schedule import learning_rate


def test_an_unscored_completion_is_left_out_of_the_baseline():
    scale = math.sqrt(1 / 3) + 1e-4  # of 1, 0, 1, whose mean is 2/3
    expected = [1 / 3 / scale, 0, -2 / 3 / scale, 1 / 3 / scale]
    assert group_advantages([1, None, 0, 1]) == pytest.approx(expected)


@pytest.mark.parametrize(
    "scores",
    [[0.7] * 3, [0.1 + 0.2, 0.3], [0.1 + 0.2 - 0.3, 0], [torch.tensor(0.7).item(), 0.7], [None, 1]],
)
def test_scores_that_differ_only_by_rounding_give_exactly_zero(scores):
    assert group_advantages(scores) == [0] * len(scores)


@pytest.mark.parametrize("scores", [[1e9, 1e9 + 1], [1e-9, 2e-9]])
def test_small_real_differences_count(scores):
    low, high = group_advantages(scores)
    assert low < 0 < high


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
@pytest.mark.parametrize(
    ("keys", "warmup"), [({}, 0), ({"warmup_steps": 3}, 3), ({"warmup_ratio": 0.15}, 2)]
)
def test_schedules_are_those_of_transformers(schedule, keys, warmup):
    config = OptimizerConfig(learning_rate=0.1, schedule=schedule, **keys)
    name = schedule.replace("constant", "constant_with_warmup")
    theirs = get_scheduler(name, torch.optim.SGD([torch.zeros(1)], lr=0.1), warmup, 10)
    expected = [0.1 * theirs.lr_lambdas[0](done) for done in range(10)]
    assert [learning_rate(config, done, 10) for done in range(10)] == pytest.approx(expected)


def alone(layer):
    layer.device, layer.dtype = layer.weight.device, layer.weight.dtype
    return Replicas(
        World(), Network(layer), SimpleNamespace(plan=ExecutionPlan(fused_optimizer=True))
    )


def step_on(optimizer, loss):
    with optimizer.accumulating():
        loss().backward()
    norm = optimizer.gradient_norm()
    optimizer.step(norm)
    return norm


def test_tiny_updates_to_bf16_weights_are_not_rounded_away():
    layer = torch.nn.Linear(8, 8, bias=False, dtype=torch.bfloat16)
    torch.nn.init.constant_(layer.weight, 0.02)
    before = layer.weight.float().clone()
    optimizer = Optimizer(alone(layer), OptimizerConfig(learning_rate=1e-6), 1000)
    for _ in range(1000):
        step_on(optimizer, layer.weight.sum)
    assert (before - layer.weight.float()).mean().item() == pytest.approx(1e-3, rel=0.07)


def test_steps_equal_torchs_adamw_with_clipping_and_no_decay_on_biases():
    ours, theirs = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    config = OptimizerConfig(learning_rate=0.1, weight_decay=0.5, adam_betas=(0.8, 0.9))
    optimizer = Optimizer(alone(ours), config, 3)
    groups = [{"params": [theirs.weight]}, {"params": [theirs.bias], "weight_decay": 0}]
    adamw = torch.optim.AdamW(groups, lr=0.1, betas=(0.8, 0.9), weight_decay=0.5)
    for size in (10.0, 0.01, 3.0):
        adamw.zero_grad()
        (size * theirs(torch.ones(3)).sum()).backward()
        unclipped = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        adamw.step()
        norm = step_on(optimizer, lambda size=size: size * ours(torch.ones(3)).sum())
        torch.testing.assert_close(norm, unclipped)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def updater_for(model, warn=print):
    return make_updater(make_policy(model)[0], warn=warn, rate=0.01)[0]


def batch_of(*scores):
    groups = [make_scored_group((5, 6), [(7, 8), (9, 10, 11)], scores)]
    return make_batch(groups, ObjectiveConfig(), 3)


def test_an_all_flat_step_computes_nothing_and_still_moves_by_momentum():
    model = make_model()
    updater = updater_for(model)
    updater.update(batch_of(0, 1), 1)
    before = model.model.norm.weight.clone()
    metrics = updater.update(batch_of(1, 1), 1)
    assert (metrics["computed_tokens"], metrics["grad_norm"]) == (0, 0)
    assert not torch.equal(model.model.norm.weight, before)


def test_a_nan_gradient_leaves_no_trace_and_repeats_stop_the_run():
    model, twin, warnings = make_model(), make_model(), []
    updater = updater_for(model, warnings.append)
    with model.model.norm.weight.register_hook(lambda grad: grad * torch.nan):
        updater.update(batch_of(0, 1), 1)
    updater.update(batch_of(1, 0), 1)
    updater_for(twin).update(batch_of(1, 0), 1)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert "skipped" in warnings[0]
    model.model.norm.weight.register_hook(lambda grad: grad * torch.nan)
    updater.update(batch_of(0, 1), 1)
    updater.update(batch_of(0, 1), 1)
    with pytest.raises(TrainingError, match="3 updates in a row"):
        updater.update(batch_of(0, 1), 1)
