"""Engines made of other engines: by a prompt's length, and by the memory there is."""

from collections.abc import Callable, Sequence

from umbel.config.schema import SamplingConfig
from umbel.errors import TrainingError
from umbel.groups import Group
from umbel.model.hardware import is_out_of_memory, release_memory
from umbel.model.policy import Policy
from umbel.model.replay import WITHOUT_REPLAY
from umbel.sampling.engine import Engine, Request


class ByLength:
    """Sends each prompt to the engine that is exact for its length."""

    def __init__(self, within: Engine, limit_tokens: float, beyond: Engine) -> None:
        self._within, self._limit_tokens, self._beyond = within, limit_tokens, beyond

    def sample(self, requests: Sequence[Request], settings: SamplingConfig) -> list[Group]:
        fits = [len(r.prompt.ids) + settings.max_tokens <= self._limit_tokens for r in requests]
        groups: dict[int, Group] = {}
        for wanted, engine in ((True, self._within), (False, self._beyond)):
            if numbers := [n for n, fit in enumerate(fits) if fit == wanted]:
                sampled = engine.sample([requests[n] for n in numbers], settings)
                groups |= dict(zip(numbers, sampled, strict=True))
        return [groups[n] for n in range(len(requests))]


class Shrinking:
    """Samples again whenever memory runs out: unrecorded, and then with half as many rows."""

    def __init__(
        self, make: Callable[[int], Engine], rows: int, policy: Policy, warn: Callable[[str], None]
    ) -> None:
        self._make, self._rows, self._policy, self._warn = make, rows, policy, warn

    def sample(self, requests: Sequence[Request], settings: SamplingConfig) -> list[Group]:
        while True:
            try:
                return self._make(self._rows).sample(requests, settings)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            was_recording = requests[0].trains and self._policy.stop_recording()
            release_memory()
            if was_recording:
                self._warn(f"Out of memory. {WITHOUT_REPLAY}.")
                continue
            self._rows = min(self._rows, sum(request.count for request in requests)) // 2
            if not self._rows:
                raise TrainingError(
                    "Out of memory, even sampling one completion at a time. Lower "
                    "sampling.max_tokens or data.max_prompt_tokens, or use a smaller model."
                )
            self._warn(f"Out of memory. Going on sampling {self._rows} completions at a time.")
