"""Ask every reward about a step's groups."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import islice
from statistics import fmean
from typing import Any

from umbel.config.schema import RewardConfig, ScoringConfig
from umbel.data.rows import Rows
from umbel.errors import InputError, suggestion
from umbel.groups import Completion, Group, Prompt, RolloutBatch, ScoredGroup
from umbel.model.reasoning import COMMON_MARKS, Marks
from umbel.model.special_tokens import marks_of
from umbel.objective.advantages import Scores, scored
from umbel.rewards.arguments import Context, Item, TrainerState
from umbel.rewards.calling import EventLoop
from umbel.rewards.combining import combined, normalised
from umbel.rewards.episodes import EpisodeSupport, with_environments_own
from umbel.rewards.loading import default_name
from umbel.rewards.messages import parsed_message
from umbel.rewards.reward import Report, Reward


class Scorer:
    def __init__(
        self,
        configs: Sequence[RewardConfig],
        scoring: ScoringConfig,
        warn: Callable[[str], None],
        tokenizer: Callable[[], Any] | None = None,
        episodes: EpisodeSupport | None = None,
    ) -> None:
        """`tokenizer` gives the policy's, and is not called before there is something to score."""
        self._tokenizer, self._owns_loop = tokenizer, episodes is None
        episodes = episodes or EpisodeSupport(EventLoop())
        self._combine, self._loop = scoring.combine, episodes.loop
        self._adds_columns = episodes.adds_columns
        listed, configs = len(configs), with_environments_own(configs, episodes.rewards)
        self.rewards = [
            Reward(config, name, f"rewards.{number}", self._loop, warn, episodes.arguments)
            for number, (config, name) in enumerate(zip(configs, _names(configs), strict=True))
        ]
        self._unlisted = [reward.name for reward in self.rewards[listed:]]  # environments' own
        self.columns = {column for reward in self.rewards for column in reward.columns}
        self.weights = weights = {reward.name: reward.config.weight for reward in self.rewards}
        self.main = scoring.main or max(weights, key=lambda name: weights[name], default="")
        self._pass_score = scoring.pass_score
        if self.main and self.main not in weights:
            raise InputError(
                f"scoring.main: no reward is named {self.main!r}. Choose from {list(weights)}."
                + suggestion(self.main, weights)
            )

    @property
    def judges(self) -> int:
        """How many of the rewards ask a server about each completion."""
        return sum(reward.is_judge for reward in self.rewards)

    def chosen(self, names: Sequence[str] | None, key: str) -> tuple[str, ...] | None:
        """The rewards that score a source which asks for `names` at `key`."""
        for name in (name for name in names or () if name not in self.weights):
            raise InputError(
                f"{key}: no reward is named {name!r}. Choose from {list(self.weights)}."
                + suggestion(name, self.weights)
            )
        return (*names, *self._unlisted) if names else None

    def passes(self, group: ScoredGroup) -> list[float]:
        """1 or 0 for each completion that the main reward scored, or its source's heaviest."""
        own = [name for name in self.weights if group.prompt.is_scored_by(name)]
        main = self.main if self.main in own else max(own, key=self.weights.__getitem__)
        return [float(s >= self._pass_score - 1e-9) for s in scored(group.rewards[main])]

    def check(self, rows: Rows, names: Sequence[str] | None = None) -> None:
        for reward in self.rewards:
            if names is None or reward.name in names:
                reward.check(None if self._adds_columns else rows)

    def close(self) -> None:
        self._loop.interrupt()
        if self._owns_loop:
            self._loop.close()
        for reward in self.rewards:
            reward.close()

    def score(
        self, groups: Sequence[Group], state: TrainerState, contexts: Sequence[Context] = ()
    ) -> RolloutBatch:
        """`contexts` has one for each completion, if any. No reward is asked about an episode
        whose environment failed."""
        flat = [(n, each) for n, group in enumerate(groups) for each in group.completions]
        contexts = contexts or [Context(groups[number].prompt) for number, _ in flat]
        items = [
            Item(number, own.prompt, each, self._parsed(own.prompt, each), own.environment)
            for (number, each), own in zip(flat, contexts, strict=True)
        ]
        reports = self._reports(items, state)
        by_reward = {
            reward.name: _regroup(report.scores, groups)
            for reward, report in zip(self.rewards, reports, strict=True)
        }
        extras = self._extras(reports, groups, len(items))
        rewarded = [
            ScoredGroup(
                group.prompt,
                group.completions,
                scores=(),
                raw_scores=(),
                rewards={name: scores[n] for name, scores in by_reward.items()},
                extras={column: values[n] for column, values in extras.items()},
            )
            for n, group in enumerate(groups)
        ]
        return RolloutBatch(self.combine(rewarded), self._metrics(reports))

    def combine(self, groups: Sequence[ScoredGroup]) -> tuple[ScoredGroup, ...]:
        """`groups` with their scores made anew from their rewards, as one step."""
        # Each is [rewards, groups, completions].
        raw = [[group.rewards[reward.name] for group in groups] for reward in self.rewards]
        scaled = [
            normalised(scores, reward.config.normalize)
            for reward, scores in zip(self.rewards, raw, strict=True)
        ]
        return tuple(
            replace(
                group,
                scores=self._totals([scores[n] for scores in scaled]),
                raw_scores=self._totals([scores[n] for scores in raw]),
            )
            for n, group in enumerate(groups)
        )

    @cached_property
    def _marks(self) -> Marks:
        return marks_of(self._tokenizer()) if self._tokenizer else COMMON_MARKS

    def _parsed(self, prompt: Prompt, completion: Completion) -> dict[str, Any] | None:
        wanted = any(reward.form == "parsed" for reward in self.rewards)
        if (
            wanted
            and not completion.transcript
            and self._tokenizer
            and not isinstance(prompt.given, str)
        ):
            return parsed_message(self._tokenizer(), prompt, completion)
        return None

    def _reports(self, items: list[Item], state: TrainerState) -> list[Report]:
        """Async rewards wait side by side, while the others take their turns on this thread."""
        waiting = [reward for reward in self.rewards if reward.is_async]
        marks = self._marks

        def ask(reward: Reward) -> Report:
            kept = [
                index
                for index, item in enumerate(items)
                if item.prompt.is_scored_by(reward.name) and not _has_failed(item.completion)
            ]
            report = reward.score([items[index] for index in kept], state, marks)
            return _spread_over(report, kept, len(items))

        with ThreadPoolExecutor(max(1, len(waiting))) as threads:
            try:
                futures = {reward: threads.submit(ask, reward) for reward in waiting}
                done = {reward: ask(reward) for reward in self.rewards if reward not in futures}
                done |= {reward: future.result() for reward, future in futures.items()}
            except BaseException:
                self.close()  # or leaving the executor would wait for them
                raise
        reports = [done[reward] for reward in self.rewards]
        for reward, report in zip(self.rewards, reports, strict=True):
            lowest = min(scored(report.scores), default=0)
            if self._combine in ("product", "geometric_mean") and lowest < 0 < reward.config.weight:
                raise InputError(
                    f"reward {reward.name!r} gave {lowest:g}, but scoring.combine = "
                    f'"{self._combine}" needs scores of 0 or more. Shift it, or use "sum".'
                )
        return reports

    def _totals(self, by_reward: Sequence[Scores]) -> tuple[float | None, ...]:
        weights, by_completion = list(self.weights.values()), zip(*by_reward, strict=True)
        return tuple(combined(each, weights, self._combine) for each in by_completion)

    def _extras(
        self, reports: list[Report], groups: Sequence[Group], count: int
    ) -> dict[str, list[tuple[Any, ...]]]:
        extras: dict[str, list[tuple[Any, ...]]] = {}
        for reward, report in zip(self.rewards, reports, strict=True):
            for column, values in report.extras.items():
                name = f"{reward.name}/{column}" if column in extras else column
                extras[name] = _regroup([values.get(index) for index in range(count)], groups)
        return extras

    def _metrics(self, reports: list[Report]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        logged = defaultdict(list)
        for reward, report in zip(self.rewards, reports, strict=True):
            if reward.config.on_error != "stop":
                metrics[f"failures/{reward.name}"] = report.failures
            for name, value in report.metrics:
                logged[f"logged/{name}"].append(value)  # apart, so `step` or `reward` cannot clash
        return metrics | {name: fmean(values) for name, values in logged.items()}


def _has_failed(completion: Completion) -> bool:
    return completion.transcript is not None and completion.transcript.ending == "error"


def _spread_over(report: Report, places: Sequence[int], count: int) -> Report:
    """A report on the items at `places`, as one on all `count` of them."""
    scores = dict(zip(places, report.scores, strict=True))
    extras = {name: {places[n]: v for n, v in each.items()} for name, each in report.extras.items()}
    return replace(report, scores=[scores.get(index) for index in range(count)], extras=extras)


def _regroup(values: Sequence[Any], groups: Sequence[Group]) -> list[tuple[Any, ...]]:
    rest = iter(values)
    return [tuple(islice(rest, len(group.completions))) for group in groups]


def _names(configs: Sequence[RewardConfig]) -> list[str]:
    """Each reward's name. A default that is taken gets a number."""
    chosen = [config.name for config in configs]
    names: list[str] = []
    for number, config in enumerate(configs):
        if config.name and config.name in names:
            raise InputError(f"rewards.{number}.name: {config.name!r} is taken. Choose another.")
        name, copies = config.name or default_name(config), 1
        while not config.name and (name in names or name in chosen):
            copies += 1
            name = f"{default_name(config)}_{copies}"
        names.append(name)
    return names
