"""The engine that a plan gives, made of others: by a prompt's length, and by what has failed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from umbel.config.schema import SamplingConfig
from umbel.config.training import MemoryConfig
from umbel.errors import OutOfMemory
from umbel.groups import Group
from umbel.images import has_images, images_in
from umbel.model.loading import end_token_ids
from umbel.model.memory import is_out_of_memory, release_memory
from umbel.model.policy import Policy
from umbel.model.vision.tower import GRAPHS_GIVEN_UP
from umbel.sampling.builtin import BuiltinEngine, ObservedImage
from umbel.sampling.cuda_graphs import CaptureError
from umbel.sampling.engine import Engine, Request
from umbel.sampling.episodes import logs_of
from umbel.sampling.plain import PlainEngine
from umbel.sampling.shapes import DecodeShapes
from umbel.sampling.turn_by_turn import TurnByTurn


def sampling_rows(memory: MemoryConfig, device: torch.device) -> int:
    return memory.sampling_rows or (64 if device.type == "cpu" else 128)


class Routed:
    """Sends each request to the `fast` engine if that is exact for it, and else to the `slow`."""

    def __init__(
        self, fast: Engine, slow: Engine, is_exact: Callable[[Request, SamplingConfig], bool]
    ) -> None:
        self._fast, self._slow, self._is_exact = fast, slow, is_exact

    def sample(self, requests: Sequence[Request], settings: SamplingConfig) -> list[Group]:
        fits = [self._is_exact(request, settings) for request in requests]
        groups: dict[int, Group] = {}
        for wanted, engine in ((True, self._fast), (False, self._slow)):
            if numbers := [n for n, fit in enumerate(fits) if fit == wanted]:
                sampled = engine.sample([requests[n] for n in numbers], settings)
                groups |= dict(zip(numbers, sampled, strict=True))
        return [groups[n] for n in range(len(requests))]


class LocalEngine:
    """Samples from the policy's own model. If a capture fails it starts again, eagerly. If memory
    runs out it keeps nothing for the update, then goes on with half as many rows."""

    def __init__(
        self,
        policy: Policy,
        tokenizer: Any,
        sampling: SamplingConfig,
        memory: MemoryConfig,
        warn: Callable[[str], None],
    ) -> None:
        self._policy, self._tokenizer, self._warn = policy, tokenizer, warn
        self._end_ids = end_token_ids(policy.model, tokenizer, sampling.end_of_turn)
        self._is_plain = sampling.engine == "plain" or not policy.plan.shared_prompts
        self._rows, self._eager = sampling_rows(memory, policy.model.device), False
        self._trains = False

    def sample(self, requests: Sequence[Request], settings: SamplingConfig) -> list[Group]:
        requests = [replace(r, episodes=logs_of(r, settings.max_tokens)) for r in requests]
        try:
            return self._sample(requests, settings)
        finally:
            if self._policy.tower and not any(request.trains for request in requests):
                self._policy.tower.release()

    def _sample(self, requests: Sequence[Request], settings: SamplingConfig) -> list[Group]:
        self._trains, keeps_episodes = (
            any(r.trains for r in requests),
            self._policy.plan.episode_cache,
        )
        while True:
            try:
                with self._policy.computing():
                    return self._engine(keeps_episodes).sample(requests, settings)
            except ObservedImage:
                keeps_episodes = False
                continue
            except CaptureError as error:
                self._eager = True
                self._warn(f"Going on without CUDA graphs, as {error}.")
                continue
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            self._shrink(requests)  # out here, where the traceback no longer holds the cache

    def _engine(self, keeps_episodes: bool) -> Engine:
        policy, common = self._policy, (self._tokenizer, self._end_ids)
        images = policy.tower.processor if policy.tower else None
        plain = TurnByTurn(PlainEngine(policy.model, *common, self._rows, policy.plan, images))
        if self._is_plain:
            return plain
        shapes = DecodeShapes.on(policy.model.device, self._rows)
        builtin: Engine = BuiltinEngine(policy, *common, shapes, self._eager)
        builtin = Routed(builtin, plain, self._prepare_images) if policy.tower else builtin
        return Routed(builtin if keeps_episodes else TurnByTurn(builtin), plain, self._fits)

    def _fits(self, request: Request, settings: SamplingConfig) -> bool:
        longest = self._policy.limit.tokens - settings.max_tokens - request.longest_opening
        # A prompt's last token is decoded, and a mixer can decode only from a state.
        return (2 if self._policy.plan.mixers else 1) <= len(request.prompt.ids) <= longest

    def _prepare_images(self, request: Request, _settings: SamplingConfig) -> bool:
        """Run the tower, if the fast path can take its features. A prompt's last token is decoded,
        and so must be text."""
        tower, ids = self._policy.tower, request.prompt.ids
        if tower and (images := images_in(ids)):
            if not tower.is_shared or has_images(ids[-1:]):
                return False
            tower.prepare(images, self._trains)
        return True

    def _shrink(self, requests: Sequence[Request]) -> None:
        if self._policy.tower and self._policy.tower.give_up_graphs():
            self._warn(f"Out of memory. {GRAPHS_GIVEN_UP}")
            return
        given_up = requests[0].trains and self._policy.speedups.give_up()
        release_memory()
        if given_up:
            self._warn(f"Out of memory. {given_up}.")
            return
        rows = min(self._rows, sum(request.count for request in requests)) // 2
        if not rows:
            raise OutOfMemory(
                "Out of memory, even sampling one completion at a time. Lower "
                "sampling.max_tokens or data.max_prompt_tokens, or use a smaller model."
            )
        self._rows = rows
        self._warn(f"Out of memory. Going on sampling {rows} completions at a time.")
