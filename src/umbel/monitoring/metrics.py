"""The numbers that describe a round of scored groups."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from umbel.groups import Round, ScoredGroup
from umbel.monitoring.listener import Record
from umbel.objective.advantages import group_advantages, is_flat, scored, spread
from umbel.objective.batch import Batch


def step_record(step: int, batch: Batch, more: Mapping[str, float]) -> Record:
    metrics = {"step": step, **group_metrics(batch.groups), **more}
    return Record(step, "train", metrics, batch.groups, batch.advantages)


def evaluation_record(step: int, evaluated: Round) -> Record:
    metrics = {**group_metrics(evaluated.groups), **evaluated.metrics}
    return Record(
        step,
        "eval",
        {"step": step, **{f"eval/{name}": value for name, value in metrics.items()}},
        evaluated.groups,
        [group_advantages(group.scores) for group in evaluated.groups],
    )


def group_metrics(groups: Sequence[ScoredGroup]) -> dict[str, float | None]:
    completions = [completion for group in groups for completion in group.completions]
    scores = [score for group in groups for score in group.raw_scores]
    lengths = [len(completion.ids) for completion in completions]
    return {
        "reward": _mean(scores),
        "reward_std": fmean(spread(group.raw_scores) for group in groups),
        **{
            f"rewards/{name}": _mean(score for group in groups for score in group.rewards[name])
            for name in groups[0].rewards
        },
        "flat_groups": fmean(is_flat(group.scores) for group in groups),
        "unscored": fmean(score is None for score in scores),
        "length": fmean(lengths),
        "truncated": fmean(completion.truncated for completion in completions),
        "entropy": fmean([completion.entropy for completion in completions], weights=lengths),
        "prompt_tokens": sum(len(group.prompt.ids) for group in groups),
        "completion_tokens": sum(lengths),
    }


def _mean(scores: Iterable[float | None]) -> float | None:
    values = scored(list(scores))
    return fmean(values) if values else None
