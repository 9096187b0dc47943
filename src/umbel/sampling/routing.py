"""Send each prompt to the engine that is exact for its length."""

from collections.abc import Sequence

from umbel.config.schema import SamplingConfig
from umbel.groups import Group
from umbel.sampling.engine import Engine, Request


class ByLength:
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
