"""Evaluate on the held-out prompts, with intervals and the change since their baseline."""

import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from umbel.config import Config
from umbel.groups import Prompt, RolloutBatch
from umbel.monitoring.intervals import Estimate, change, estimate
from umbel.rewards.arguments import TrainerState
from umbel.store.baselines import HELD_OUT, Baseline, fingerprint_of

Measures = dict[str, list[list[float]]]  # by name, each prompt's values. The first is the headline.


class Evaluator(Protocol):
    def evaluate(
        self, prompts: Sequence[Prompt], state: TrainerState
    ) -> tuple[RolloutBatch, Measures]: ...


class HeldOut:
    def __init__(
        self,
        prompts: Sequence[Prompt],
        evaluator: Evaluator,
        config: Config,
        warn: Callable[[str], None],
    ) -> None:
        self._prompts, self.evaluator, self._warn = prompts, evaluator, warn
        self._every = config.evaluation.every or 0
        # For each way of scoring that the run has had, its first evaluation's step and measures.
        self._baselines: dict[str, dict[str, Any]] = {}

    def begin(self, fingerprints: Mapping[str, int]) -> None:
        self._fingerprint = fingerprint_of(fingerprints, HELD_OUT)
        # The fingerprint leaves the chat template out, so that different models can be compared.
        # A model's gain over its own baseline needs the very same tokens.
        tokens = zlib.crc32(repr([prompt.ids for prompt in self._prompts]).encode())
        self._key = f"{self._fingerprint} {tokens}"

    def baseline(self, step: int) -> Baseline:
        """The baseline that an evaluation at `step` is compared with."""
        return [self._fingerprint, self._baselines.get(self._key, {"step": step})["step"]]

    def is_due(self, step: int) -> bool:
        is_first = self._key not in self._baselines
        return is_first or (self._every > 0 and step % self._every == 0)

    def evaluate(self, state: TrainerState) -> tuple[RolloutBatch, dict[str, float | None]]:
        """The groups, and what was measured on them."""
        start = time.perf_counter()
        evaluated, measures = self.evaluator.evaluate(self._prompts, state)
        measures |= _by_source(measures, self._prompts)
        estimates = {name: estimate(by_prompt) for name, by_prompt in measures.items()}
        paired = _paired(measures)
        if first := self._baselines.get(self._key):
            before = first["paired"]
            estimates |= {n: change(before[n], now) for n, now in paired.items() if n in before}
        else:
            first = {"step": state.global_step, "paired": paired}
            self._baselines = self._baselines | {self._key: first}  # a snapshot holds the old dict
        more = {"prompts": len(self._prompts), "fingerprint": self._fingerprint}
        more |= {"change_since": first["step"]} if first["step"] else {}
        evaluated = _with_measures(evaluated, measures)
        return evaluated, _flat(estimates) | more | {"seconds": time.perf_counter() - start}

    def state_dict(self) -> dict[str, Any]:
        return {"baselines": self._baselines}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._baselines = (state or {}).get("baselines", {})


def _with_measures(evaluated: RolloutBatch, measures: Measures) -> RolloutBatch:
    groups = (
        replace(group, measures={name: each[n] for name, each in measures.items() if each[n]})
        for n, group in enumerate(evaluated.groups)
    )
    return replace(evaluated, groups=tuple(groups))


def _by_source(measures: Measures, prompts: Sequence[Prompt]) -> Measures:
    return {
        f"sources/{source}/{name}": [
            values if prompt.source == source else []
            for prompt, values in zip(prompts, measures[name], strict=True)
        ]
        for source in sorted(filter(None, {prompt.source for prompt in prompts}))
        for name in ("reward", "greedy", "loss")
        if name in measures
    }


def _paired(measures: Measures) -> Measures:
    """The measures whose change is given, under its name: the headline, that of each source, and
    each of several rewards."""
    headline = next(iter(measures))
    rewards = [name for name in measures if name.startswith("rewards/")]
    sources = [n for n in measures if n.startswith("sources/") and n.endswith(f"/{headline}")]
    parts = sources + (rewards if len(rewards) > 1 else [])
    return {"change": measures[headline]} | {f"change/{name}": measures[name] for name in parts}


def _flat(estimates: dict[str, Estimate]) -> dict[str, float | None]:
    return {
        f"{prefix}{name}": value
        for name, found in estimates.items()
        for prefix, value in zip(("", "low/", "high/"), found, strict=True)
    }
