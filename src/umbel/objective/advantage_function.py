"""Call the built-in advantage, or the user's own, on each of a step's groups."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from umbel.config.objective import ObjectiveConfig
from umbel.errors import InputError, brief
from umbel.groups import Completion, Prompt, ScoredGroup
from umbel.objective.advantages import relative, scored
from umbel.objective.functions import Function, failures_explained
from umbel.system.importing import import_function

_KEY = "objective.advantage"
_NUMBERS = "scores", "batch_scores", "lengths", "truncated", "entropies", "step"
_OFFERED = *_NUMBERS, "rewards", "completions", "row"
_SETTINGS = {"baseline", "scale", "population_spread"}


class Advantage:
    """The function sees only the completions that have a score. The others get 0."""

    def __init__(self, objective: ObjectiveConfig) -> None:
        self._is_supervised = objective.is_supervised
        own = objective.advantage and import_function(objective.advantage, _KEY)
        options = objective.options if own else objective.model_dump(include=_SETTINGS)
        self.function = Function(own or relative, _KEY, _OFFERED, options)

    def __call__(self, groups: Sequence[ScoredGroup], step: int) -> list[list[float]]:
        if self._is_supervised:
            return [[1.0] * len(group.completions) for group in groups]
        everything = [score for group in groups for score in scored(group.scores)]
        return [self._of_group(group, everything, step) for group in groups]

    def check(self) -> None:
        """Try it on a made-up group, unless it reads what only real ones have."""
        if set(self.function.names) <= set(_NUMBERS):
            scores, prompt = (1.0, 0.0, 1.0, 0.0), Prompt({}, "a made-up group", "", "", "", ())
            texts = (Completion((0,) * n, "", "eos", (True,) * n, (), 1 / n) for n in (3, 5, 8, 4))
            groups = [ScoredGroup(prompt, tuple(texts), scores, scores, {})]
            if self(groups, 1) != self(groups, 1):
                raise InputError(
                    f"{self.function.label} gives other numbers when called again, so processes "
                    "and resumed runs would disagree. Keep no state in it, and draw nothing random."
                )

    def _of_group(self, group: ScoredGroup, everything: list[float], step: int) -> list[float]:
        kept = [index for index, score in enumerate(group.scores) if score is not None]
        completions = [group.completions[index] for index in kept]

        def array(values: Sequence[float | None]) -> np.ndarray:
            return np.array([values[index] for index in kept], float)  # None becomes NaN

        makers: dict[str, Any] = {
            "scores": lambda: array(group.scores),
            "batch_scores": lambda: np.array(everything),
            "rewards": lambda: {name: array(each) for name, each in group.rewards.items()},
            "lengths": lambda: np.array([len(each.sampled_ids) for each in completions]),
            "truncated": lambda: np.array([each.truncated for each in completions]),
            "entropies": lambda: array([each.entropy for each in group.completions]),
            "completions": lambda: [each.text for each in completions],
            "row": lambda: dict(group.prompt.row),
            "step": lambda: step,
        }
        label = f"{self.function.label}, on {group.prompt.place},"
        with failures_explained(label), np.errstate(all="ignore"):
            found = self.function(lambda name: makers[name]()) if kept else []
        try:
            values = [float(value) for value in found]
        except (TypeError, ValueError):
            values = []
        if len(values) != len(kept) or not np.isfinite(values).all():
            raise InputError(
                f"{label} returned {brief(found)} for the scores {brief(scored(group.scores))}. "
                "Return a finite number for each score, also where all are equal."
            )
        by_index = dict(zip(kept, values, strict=True))
        return [by_index.get(index, 0.0) for index in range(len(group.scores))]
