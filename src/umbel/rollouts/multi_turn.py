"""The rollout whose completions are episodes. An environment cannot move between processes, so
the rank that samples a group also resets, scores and closes its environments."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from umbel.config.schema import SamplingConfig
from umbel.environments.instance import Instance
from umbel.groups import Group, Prompt, RolloutBatch, ScoredGroup
from umbel.rewards.arguments import Context, TrainerState
from umbel.rollouts.distributed import merge_metrics
from umbel.rollouts.episode import EpisodeDriver
from umbel.rollouts.openings import Openings
from umbel.rollouts.rollout import RolloutParts
from umbel.sampling.engine import Engine, Request
from umbel.store.folder import plain
from umbel.system.randomness import keyed
from umbel.system.threads import in_background


@dataclass(frozen=True)
class _Played:
    group: ScoredGroup
    metrics: Mapping[str, float]  # all of its rank's, with that rank's first group


class MultiTurn:
    def __init__(self, parts: RolloutParts, openings: Openings) -> None:
        self._parts, self._openings = parts, openings

    def run(
        self, requests: Sequence[Request], settings: SamplingConfig, state: TrainerState
    ) -> RolloutBatch:
        costs = [len(each.prompt.ids) + each.count * settings.max_tokens for each in requests]
        share = partial(self._play_share, settings, state)
        played = self._parts.engine.shared_out(requests, costs, share)
        groups = [
            replace(each.group, prompt=replace(each.group.prompt, row=request.prompt.row))
            for request, each in zip(requests, played, strict=True)
        ]
        metrics = merge_metrics([each.metrics for each in played])
        for name in ("sampling_seconds", "reward_seconds"):  # the ranks work side by side
            metrics[name] = max(each.metrics.get(name, 0) for each in played)
        return RolloutBatch(self._parts.scorer.combine(groups), metrics)

    def _play_share(
        self, settings: SamplingConfig, state: TrainerState, engine: Engine, mine: list[Request]
    ) -> list[_Played]:
        size = len(mine)
        if self._openings.environments.classes and not mine[0].trains:
            # An evaluation keeps no more environments alive than a training step does.
            size = max(1, settings.prompts * settings.group_size // mine[0].count)
        waves = [mine[start : start + size] for start in range(0, len(mine), size)]
        batches = [self._play(wave, settings, state, engine) for wave in waves]
        metrics, world = merge_metrics([batch.metrics for batch in batches]), self._parts.world
        groups = [group for batch in batches for group in batch.groups]
        if world.size > 1:  # every rank has the rows already, and they may not pickle
            groups = [
                replace(each, prompt=replace(each.prompt, row={}), extras=plain(each.extras))
                for each in groups
            ]
        return [_Played(group, {} if n else metrics) for n, group in enumerate(groups)]

    def _play(
        self, requests: list[Request], settings: SamplingConfig, state: TrainerState, engine: Engine
    ) -> RolloutBatch:
        start = time.perf_counter()
        by_group = [self._episodes(request) for request in requests]
        episodes = [each for group in by_group for each in group]
        try:
            begun = self._begin(requests, by_group, settings.max_tokens)
            sampled = engine.sample(begun, settings)
            middle = time.perf_counter()
            _together("get_reward", ((each, each.collect_rewards) for each in episodes))
            groups = list(map(_with_transcripts, sampled, by_group))
            contexts = list(chain(*map(_contexts, groups, by_group)))
            scored = self._parts.scorer.score(groups, state, contexts)
        finally:
            _close(episodes)
        metrics = {
            "environment_failures": sum(each.has_failed for each in episodes),
            "sampling_seconds": middle - start,
            "reward_seconds": time.perf_counter() - middle,
        }
        return RolloutBatch(scored.groups, scored.metrics | metrics)

    def _episodes(self, request: Request) -> list[EpisodeDriver]:
        """None for a row that has no tools and no environment."""
        setup, place = self._openings.setup(request.prompt), request.prompt.place
        return [EpisodeDriver(Instance(setup), place) for _ in range(request.count) if setup]

    def _begin(
        self, requests: list[Request], by_group: list[list[EpisodeDriver]], max_tokens: int
    ) -> list[Request]:
        pairs = list(zip(requests, by_group, strict=True))
        resets = ((e, partial(e.reset, r.prompt, _seed(r))) for r, own in pairs for e in own)
        _together("reset", resets)

        def shared(prompt: Prompt, own: list[EpisodeDriver]) -> Prompt:
            return self._openings.begin(prompt, own, max_tokens) if own else prompt

        return [replace(r, prompt=shared(r.prompt, own), episodes=tuple(own)) for r, own in pairs]


def _seed(request: Request) -> int:
    """For `reset`: one for the whole group, whose episodes are compared with each other."""
    return int(keyed(*request.key, 0, 0).integers(2**31)) if request.key else 0


def _with_transcripts(group: Group, episodes: list[EpisodeDriver]) -> Group:
    completions = tuple(map(EpisodeDriver.completion, episodes, group.completions))
    return Group(group.prompt, completions) if episodes else group


def _contexts(group: Group, episodes: list[EpisodeDriver]) -> list[Context]:
    own = [Context(each.prompt, each.instance.object) for each in episodes]
    return own or [Context(group.prompt)] * len(group.completions)


def _together(method: str, jobs: Iterable[tuple[EpisodeDriver, Callable[[], None]]]) -> None:
    """Run the jobs, which call that method, of those episodes that have an environment."""
    live = [(each.instance, job) for each, job in jobs if each.instance.setup.kind]
    for future in [in_background(job, each.is_inline(method)) for each, job in live]:
        future.result()


def _close(episodes: list[EpisodeDriver]) -> None:
    """All of them, even if Ctrl-C comes meanwhile. A second one gives up waiting."""
    started: dict[Instance, Future[None]] = {}

    def close_all() -> None:
        for each in (episode.instance for episode in episodes if episode.instance not in started):
            is_inline = each.is_inline("close") or not each.setup.kind
            started[each] = in_background(each.close, is_inline)
        for future in started.values():
            future.result()

    try:
        close_all()
    finally:
        close_all()
