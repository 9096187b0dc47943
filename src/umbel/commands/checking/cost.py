"""Estimate a run's time and memory from a trial of each part. No weight moves."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from umbel.config import Config
from umbel.evaluation.heldout import Evaluator
from umbel.groups import ScoredGroup
from umbel.model.memory import free_bytes, held_bytes, peak_bytes
from umbel.model.packing import Sample
from umbel.monitoring.metrics import zero_variance_share
from umbel.objective.batch import Batch, make_batch
from umbel.rewards.arguments import TrainerState
from umbel.runtime.components import Components
from umbel.runtime.inputs import TrainingInputs
from umbel.training.algorithms import make_algorithm, state_bytes

_SCRATCH_VALUES = 2**22
_PROMPTS_TRIED = 16
_FORWARD_SHARE = 1 / 3  # of a forward and a backward pass, roughly


@dataclass(frozen=True)
class Cost:
    steps: int
    step_seconds: float
    evaluations: int
    evaluation_seconds: float  # of each
    seconds: float
    peak_bytes: int
    available_bytes: int
    judge_calls: int


def estimate_cost(
    config: Config,
    inputs: TrainingInputs,
    components: Components,
    groups: Sequence[ScoredGroup],
    rollout_seconds: float,
) -> Cost:
    """`rollout_seconds` is what sampling and scoring `groups` took."""
    sampling, objective, device = config.sampling, config.objective, components.weights.device
    plan = components.weights.policy.plan
    sampled: float = sampling.prompts  # groups sampled in a step
    if sampling.replace_flat:
        sampled = min(sampling.most_prompts, sampled / max(1 - zero_variance_share(groups), 1e-9))
    # The tokens that an update computes if it skips no completion, and as the scores are now.
    whole = _tokens(components, _batch_without_skips(config, groups))
    batch = make_batch(
        groups, objective, sampling.max_tokens, plan.skip_zero_advantage, inputs.advantage
    )
    unskipped = _tokens(components, batch)
    tokens = (whole if sampling.replace_flat else unskipped) * sampling.prompts / len(groups)
    prepare_seconds, pass_seconds = _trial_gradient(config, components, groups)
    room = components.weights.policy.speedups.most_precomputed_tokens
    precomputed = min(1, room / (whole * sampled / len(groups))) / objective.updates
    passes = objective.iterations - _FORWARD_SHARE * precomputed
    trained = sum(master.numel() for master in components.optimizer.masters.values())
    step_seconds = (
        rollout_seconds * sampled / len(groups)
        + tokens * (prepare_seconds + pass_seconds * passes)
        + _optimizer_seconds(config, trained, device, plan.fused_optimizer)
        * objective.updates_per_step
    )

    held_out, every = len(inputs.held_out), config.evaluation.every or inputs.steps
    evaluations = 1 + -(-inputs.steps // every) if held_out else 0
    answers = held_out * (config.evaluation.samples + config.evaluation.greedy)
    evaluation_seconds = rollout_seconds * answers / sum(len(group.completions) for group in groups)
    if not config.trains_on_samples:
        evaluation_seconds = held_out * whole / len(groups) * pass_seconds * _FORWARD_SHARE
        if config.samples and components.held_out:
            evaluation_seconds = _trial_evaluation(inputs, components.held_out.evaluator)
    judged = inputs.steps * sampled * sampling.group_size * config.trains_on_samples
    judged += evaluations * answers
    return Cost(
        steps=inputs.steps,
        step_seconds=step_seconds,
        evaluations=evaluations,
        evaluation_seconds=evaluation_seconds,
        seconds=inputs.steps * step_seconds + evaluations * evaluation_seconds,
        peak_bytes=peak_bytes(device) + trained * state_bytes(config.optimizer),
        available_bytes=held_bytes(device) + free_bytes(device),
        judge_calls=round(judged) * inputs.scorer.judges,
    )


def _trial_evaluation(inputs: TrainingInputs, evaluator: Evaluator) -> float:
    """The seconds of a whole one, going by its first prompts."""
    tried, start = inputs.held_out[:_PROMPTS_TRIED], time.perf_counter()
    evaluator.evaluate(tried, TrainerState(0, inputs.steps, 0.0))
    return (time.perf_counter() - start) * len(inputs.held_out) / len(tried)


def _trial_gradient(
    config: Config, components: Components, groups: Sequence[ScoredGroup]
) -> tuple[float, float]:
    """Seconds per computed token: before a step's updates, and in a whole forward and backward."""
    sizes = [sum(len(each.ids) for each in group.completions) for group in groups]
    budget = components.updater.gradient.planner.budget([len(g.prompt.ids) for g in groups])
    count = next((n for n, size in enumerate(accumulate(sizes), 1) if size >= 1.5 * budget), None)
    tried = groups[: min(count or len(groups), config.sampling.prompts)]
    batch = _batch_without_skips(config, tried)
    start = time.perf_counter()
    gradient = components.updater.gradient
    known = gradient.prepare(batch)
    if components.updater.reference:  # the reference's pass, which only the first step does without
        gradient.logprobs(tried, [place for part in batch.parts for place in part])
    middle = time.perf_counter()
    sums = [components.updater.accumulate(batch, part, known)[0] for part in batch.parts]
    end = time.perf_counter()
    components.optimizer.clear()
    tokens, reused = (
        sum(each.get(name, 0) for each in sums) for name in ("computed_tokens", "replayed_tokens")
    )
    return (middle - start) / tokens, (end - middle) / (tokens - _FORWARD_SHARE * reused)


def _batch_without_skips(config: Config, groups: Sequence[ScoredGroup]) -> Batch:
    """The groups with made-up scores, so that none has zero variance."""
    uneven = [replace(g, scores=(1.0,) + (0.0,) * (len(g.scores) - 1)) for g in groups]
    objective = config.objective.model_copy(update={"mask_truncated": False, "advantage": None})
    return make_batch(uneven, objective, config.sampling.max_tokens)


def _tokens(components: Components, batch: Batch) -> int:
    groups = batch.groups
    samples = [
        Sample(number, index, groups[number].prompt.ids, groups[number].completions[index].ids)
        for part in batch.parts
        for number, index in part
    ]
    return sum(each.tokens for each in components.updater.gradient.planner.micro_batches(samples))


def _optimizer_seconds(config: Config, values: int, device: torch.device, fused: bool) -> float:
    scratch = torch.zeros(_SCRATCH_VALUES // 1024, 1024, device=device)
    scratch.grad = torch.ones_like(scratch)
    algorithm = make_algorithm(config.optimizer, [scratch], fused)
    for _ in range(2):  # the first makes its state
        start = time.perf_counter()
        algorithm.step()
        scratch[0, 0].item()
    return (time.perf_counter() - start) * values / _SCRATCH_VALUES
