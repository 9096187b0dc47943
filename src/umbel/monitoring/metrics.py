"""Turn a rollout batch into its metrics, and its groups into lines of `completions.jsonl`."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from umbel.groups import Group, RolloutBatch, ScoredGroup
from umbel.monitoring.episodes import episode_line, episode_metrics
from umbel.monitoring.listener import Record
from umbel.objective.advantages import group_advantages, has_zero_variance, scored, spread
from umbel.objective.batch import Batch
from umbel.rewards.scoring import Scorer
from umbel.store.logs import Line

_NGRAM = 4


def step_record(
    step: int, rollouts: RolloutBatch, batch: Batch, more: Mapping[str, float], scorer: Scorer
) -> Record:
    """Groups that dynamic sampling replaced count too, or the mean reward would be biased."""
    groups = rollouts.groups + rollouts.replaced
    metrics = {"step": step, **group_metrics(groups)}
    if not are_examples(groups):
        metrics["flat_groups"] = zero_variance_share(rollouts.groups)
    for name in groups[0].rewards:
        if scored_by(groups, name):
            metrics[f"flat_groups/{name}"] = zero_variance_share(groups, name)
    if groups[0].rewards:
        metrics["passed"] = pass_rate(groups, scorer)
        metrics |= {"repetition": _repetition(groups), "same_answer": _same_answer(groups)}
    return Record(
        step, "train", {**metrics, **more, **rollouts.metrics}, batch.groups, batch.advantages
    )


def evaluation_record(
    step: int, evaluated: RolloutBatch, measured: Mapping[str, float | None]
) -> Record:
    metrics = {**group_metrics(evaluated.groups), **evaluated.metrics, **measured}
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
    lengths = [len(completion.sampled_ids) for completion in completions]
    measured = [each for each in completions if each.entropy is not None and each.sampled_ids]
    entropies = scored([each.entropy for each in measured])
    weights = [len(each.sampled_ids) for each in measured]
    sizes = {
        "length": fmean(lengths),
        "truncated": truncated_share(groups),
        "entropy": fmean(entropies, weights) if entropies else None,
        "prompt_tokens": sum(len(group.prompt.ids) for group in groups),
        "completion_tokens": sum(lengths),
    }
    if are_examples(groups):
        return sizes
    return {
        "reward": mean_score(scores),
        "reward_std": fmean(spread(group.raw_scores) for group in groups),
        **{f"rewards/{name}": mean_score(scores_of(groups, name)) for name in groups[0].rewards},
        **{
            f"sources/{name}/{key}": value
            for name, own in by_source(groups).items()
            for key, value in _source_metrics(own).items()
        },
        "flat_groups": zero_variance_share(groups),
        "unscored": fmean(score is None for score in scores),
        **sizes,
        **episode_metrics(groups),
    }


def by_source(groups: Sequence[ScoredGroup]) -> dict[str, list[ScoredGroup]]:
    """The groups of each source that has a name."""
    names = sorted(filter(None, {group.prompt.source for group in groups}))
    return {name: [group for group in groups if group.prompt.source == name] for name in names}


def _source_metrics(groups: Sequence[ScoredGroup]) -> dict[str, float | None]:
    return {
        "reward": mean_score(score for group in groups for score in group.raw_scores),
        **{
            f"rewards/{name}": mean_score(scores_of(groups, name))
            for name in groups[0].rewards
            if groups[0].prompt.is_scored_by(name)
        },
        "flat_groups": zero_variance_share(groups),
        "length": fmean(len(each.sampled_ids) for group in groups for each in group.completions),
    }


def are_examples(groups: Sequence[ScoredGroup]) -> bool:
    """Whether they are a warm start's, which have no scores."""
    return groups[0].prompt.target is not None and not groups[0].rewards


def scored_by(groups: Sequence[ScoredGroup], reward: str) -> list[ScoredGroup]:
    """Those from the sources that have this reward."""
    return [group for group in groups if group.prompt.is_scored_by(reward)]


def zero_variance_share(groups: Sequence[ScoredGroup], reward: str | None = None) -> float:
    """The share of groups whose scores, or those of one reward, are equal and so teach nothing.
    NaN for a reward that scores none of them."""
    if reward is None:
        return fmean(has_zero_variance(group.scores) for group in groups)
    own = [has_zero_variance(group.rewards[reward]) for group in scored_by(groups, reward)]
    return fmean(own or [math.nan])


def truncated_share(groups: Sequence[Group]) -> float:
    return fmean(each.truncated for group in groups for each in group.completions)


def pass_rate(groups: Sequence[ScoredGroup], scorer: Scorer) -> float | None:
    return mean_score(value for group in groups for value in scorer.passes(group))


def scores_of(groups: Sequence[ScoredGroup], reward: str) -> list[float]:
    """All the scores that one reward gave."""
    return [score for group in groups for score in scored(group.rewards[reward])]


def group_line(group: ScoredGroup, advantages: Sequence[float] = ()) -> Line:
    """A line of `completions.jsonl`, which is also a row of offline data."""
    advantages = advantages or group_advantages(group.scores)
    completions: list[dict[str, Any]] = [
        {
            "text": completion.text,
            "score": group.scores[index],
            "rewards": {name: scores[index] for name, scores in group.rewards.items()},
            "advantage": advantages[index],
            "truncated": completion.truncated,
            **({"episode": episode_line(completion.transcript)} if completion.transcript else {}),
        }
        for index, completion in enumerate(group.completions)
    ]
    for index, completion in enumerate(completions if group.extras else ()):
        completion["extra"] = {name: values[index] for name, values in group.extras.items()}
    line: Line = {
        "row": group.prompt.row,
        "prompt": group.prompt.with_system,
        "completions": completions,
    }
    if group.weights_step is not None:
        line["weights_step"] = group.weights_step
    if group.measures:
        line["measures"] = group.measures
    if group.greedy:
        line["greedy"] = dict(zip(("text", "score"), group.greedy, strict=True))
        if group.greedy_transcript:
            line["greedy"]["episode"] = episode_line(group.greedy_transcript)
    return line


def _repetition(groups: Sequence[Group]) -> float:
    """The share of n-grams that repeat an earlier one of their completion."""
    ngrams = repeats = 0
    for ids in (each.sampled_ids for group in groups for each in group.completions):
        found = list(zip(*(ids[n:] for n in range(_NGRAM)), strict=False))
        ngrams, repeats = ngrams + len(found), repeats + len(found) - len(set(found))
    return repeats / max(ngrams, 1)


def _same_answer(groups: Sequence[Group]) -> float | None:
    """The share of completions that equal the commonest one. `None` if all have one prompt."""
    if len({group.prompt.ids for group in groups}) < 2:
        return None
    counts = Counter(each.sampled_ids for group in groups for each in group.completions)
    return max(counts.values()) / counts.total()


def mean_score(scores: Iterable[float | None]) -> float | None:
    values = scored(list(scores))
    return fmean(values) if values else None
