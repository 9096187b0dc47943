"""What the processes of a run do together. This is a world of one; `group.py` has the other."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from umbel.system.signals import uninterrupted

Result = TypeVar("Result")
Item = TypeVar("Item")
Answer = TypeVar("Answer")


class World:
    rank, size = 0, 1
    local_size = 1  # the processes on this machine
    device = "auto"  # this process's own, if there are several
    in_step = True  # false once a process has failed alone, and the others cannot be reached

    def __init__(self, warn: Callable[[str], None] = print) -> None:
        self._warn = warn

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def warn(self, text: str) -> None:
        self._warn(text)

    def together(self, work: Callable[[], Result]) -> list[Result]:
        """Every process's result. If one fails or is interrupted, all raise its error."""
        return [work()]

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Rank 0's result, for all. No signal interrupts it in a world of several."""
        return work()

    def from_main(self, items: Iterable[Item]) -> Iterator[Item]:
        """Rank 0's items, for all, one at a time."""
        return iter(items)

    def led_by_main(
        self, work: Callable[[Callable[[Item], Answer]], Result], serve: Callable[[Item], Answer]
    ) -> Result:
        """As `on_main`, but `work` is given a function with which it has every process `serve` a
        request, such as to gather a tensor. An error of `serve` must be one that all have."""
        return work(serve)

    def balanced(self, costs: Sequence[float], ranks: int | None = None) -> list[int]:
        """Whose each item is: the costliest first, each to whoever has least."""
        loads, owners = [0.0] * (ranks or self.size), [0] * len(costs)
        for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
            owners[item] = loads.index(min(loads))
            loads[owners[item]] += costs[item]
        return owners

    def shared_out(
        self,
        items: Sequence[Item],
        costs: Sequence[float],
        work: Callable[[list[Item]], Sequence[Result]],
    ) -> list[Result]:
        """A result for each of `items`, in order, with each process working on its share."""
        owners = self.balanced(costs)
        mine = [item for item, owner in zip(items, owners, strict=True) if owner == self.rank]
        shares = [iter(share) for share in self.together(lambda: work(mine) if mine else [])]
        return [next(shares[owner]) for owner in owners]

    def attending(self) -> AbstractContextManager[None]:
        """Around a run."""
        return nullcontext()

    def whole_step(self) -> AbstractContextManager[None]:
        """Signals wait for the end of this."""
        return uninterrupted(self.warn)

    def note_failure(self, error: BaseException) -> None:
        """Call this before using the world again after `error`."""
