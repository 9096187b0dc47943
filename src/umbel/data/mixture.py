"""Sources that are tasks of their own, and are drawn by weight."""

from collections.abc import Callable, Sequence
from typing import Any

from umbel.data.prompts import Prompts, PromptSupply
from umbel.data.rows import Rows
from umbel.data.views import JoinedRows
from umbel.errors import InputError
from umbel.groups import Prompt


class MixedRows(JoinedRows):
    """Each part is one source's rows, or its stream."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        super().__init__(parts)
        self.is_stream = any(part.is_stream for part in parts)

    def weights(self, warn: Callable[[str], None]) -> list[float]:
        """A source's weight is by default its size."""
        given = [source.config.weight for source in self.sources]
        found: list[float] = []
        for part, source, weight in zip(self.parts, self.sources, given, strict=True):
            if not weight and self.is_stream:
                raise InputError(
                    f"{source.key}.weight: it is not set, and beside a stream sizes cannot stand "
                    "in for weights. Give each source one."
                )
            found.append(weight or len(part))
        for source, weight, used in zip(self.sources, given, found, strict=True):
            if any(given) and not weight:
                warn(
                    f"{source.key}.weight is not set, so it is that source's size, {used:,}, which "
                    f"makes {used / sum(found):.1%} of the prompts. Set it if that is not meant."
                )
        return found


class MixedPrompts(PromptSupply):
    """The source that is furthest behind its share gives the next prompt (stride scheduling). So
    the shares hold over any stretch of a run, and each source passes through its own epochs."""

    def __init__(
        self, parts: Sequence[Prompts], weights: Sequence[float], warn: Callable[[str], None]
    ) -> None:
        self._parts, self._warn = parts, warn
        self._strides = [sum(weights) / weight for weight in weights]
        self._due = [0.0] * len(parts)

    @property
    def skipped(self) -> int:
        return sum(part.skipped for part in self._parts)

    def take(self, count: int) -> list[Prompt]:
        turns = [self._next(range(len(self._parts))) for _ in range(count)]
        taken = [iter(part.take(turns.count(n))) for n, part in enumerate(self._parts)]
        return [next(taken[number]) for number in turns]

    def take_distinct(self, count: int) -> list[Prompt]:
        """A source that runs out leaves its share to the others."""
        left, prompts = [*range(len(self._parts))], list[Prompt]()
        while left and len(prompts) < count:
            number = self._next(left)
            prompts += (taken := self._parts[number].take_distinct(1))
            if not taken:
                left.remove(number)
        return prompts

    def check_first(self, count: int) -> Prompt:
        first, *_ = (part.check_first(count) for part in self._parts)
        return first

    def state_dict(self) -> dict[str, Any]:
        sources = [part.state_dict() for part in self._parts]
        totals = {key: sum(each[key] for each in sources) for key in ("position", "skipped")}
        return totals | {"sources": sources, "due": list(self._due)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state.get("sources", ())) != len(self._parts):
            self._warn("The sources are drawn in another way than before, so each starts afresh.")
            return
        self._due = list(state["due"])
        for part, each in zip(self._parts, state["sources"], strict=True):
            part.load_state_dict(each)

    def _next(self, among: Sequence[int]) -> int:
        number = min(among, key=self._due.__getitem__)
        self._due[number] += self._strides[number]
        return number
