"""Which row comes at each position of a run. That depends on the seed and the data alone."""

from collections import deque

import numpy as np

from umbel.data.rows import Rows
from umbel.data.streams import Block, StreamRows
from umbel.errors import InputError
from umbel.system.randomness import Stream, keyed

Seed = tuple[int, ...] | None  # the run's, and in a mixture the source's number


def _permutation(rows: Rows, seed: Seed, number: int) -> range | np.ndarray:
    if seed is None:
        return range(len(rows))
    return keyed(seed[0], Stream.ORDER, number, *seed[1:]).permutation(len(rows))


class _EpochOrder:
    def __init__(self, rows: Rows, seed: Seed) -> None:
        self._rows, self._seed = rows, seed
        self._order: tuple[int, range | np.ndarray] | None = None

    def at(self, position: int) -> tuple[Rows, int]:
        epoch, offset = divmod(position, len(self._rows))
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, _permutation(self._rows, self._seed, epoch)
        return self._rows, int(self._order[1][offset])

    def in_first_epoch(self, position: int) -> bool:
        return position < len(self._rows)

    def skip_to(self, position: int) -> None:
        pass


class _BlockOrder:
    """Shuffles within each block. A resumed run reads the stream again up to where it was."""

    def __init__(self, rows: StreamRows, seed: Seed) -> None:
        self._later, self._seed = rows.later, seed
        self._kept: deque[tuple[int, Block, range | np.ndarray]] = deque()  # start, block, order
        self._needed = self._end = self._count = 0
        self._keep(rows.first)

    def at(self, position: int) -> tuple[Rows, int]:
        if not (found := self._find(position)):
            raise InputError(
                f"data.train: the stream ended after {self._end:,} rows, and cannot be read again. "
                "Lower steps, or pass the generator's function, which umbel calls for each epoch."
            )
        start, block, order = found
        return block.rows, int(order[position - start])

    def in_first_epoch(self, position: int) -> bool:
        found = self._find(position)
        return found is not None and found[1].epoch == 0

    def skip_to(self, position: int) -> None:
        """No earlier position will be asked for, so the blocks before it can be freed."""
        self._needed = position

    def _find(self, position: int) -> tuple[int, Block, range | np.ndarray] | None:
        while position >= self._end:
            if (block := next(self._later, None)) is None:
                return None
            self._keep(block)
        return next(kept for kept in reversed(self._kept) if kept[0] <= position)

    def _keep(self, block: Block) -> None:
        self._kept.append((self._end, block, _permutation(block.rows, self._seed, self._count)))
        self._end, self._count = self._end + len(block.rows), self._count + 1
        while len(self._kept) > 1 and self._kept[1][0] <= self._needed:
            self._kept.popleft()


def order_of(rows: Rows, shuffle_seed: Seed) -> _EpochOrder | _BlockOrder:
    if isinstance(rows, StreamRows):
        return _BlockOrder(rows, shuffle_seed)
    return _EpochOrder(rows, shuffle_seed)
