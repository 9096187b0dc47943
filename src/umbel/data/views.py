"""Rows made of other rows, without copying them."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from umbel.data.rows import Rows
from umbel.groups import Row


class RowsView(Rows):
    """By default, each row is the one with the same number in `rows`."""

    def __init__(self, rows: Rows) -> None:
        super().__init__()
        self._rows, self.sources = rows, rows.sources

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        rows, index = self._locate(index)
        return rows[index]

    def place(self, index: int) -> str:
        rows, index = self._locate(index)
        return rows.place(index)

    def source(self, index: int) -> Any:
        rows, index = self._locate(index)
        return rows.source(index)

    def _locate(self, index: int) -> tuple[Rows, int]:
        return self._rows, index


class JoinedRows(RowsView):
    def __init__(self, parts: Sequence[Rows]) -> None:
        super().__init__(parts[0])
        self.parts, self.starts = parts, list(accumulate(map(len, parts), initial=0))
        self.sources = list(dict.fromkeys(source for part in parts for source in part.sources))
        for part in parts:
            for shape, place in part.shapes.items():
                self.shapes.setdefault(shape, place)

    def __len__(self) -> int:
        return self.starts[-1]

    def _locate(self, index: int) -> tuple[Rows, int]:
        number = bisect_right(self.starts, index) - 1
        return self.parts[number], index - self.starts[number]


class SelectedRows(RowsView):
    def __init__(self, rows: Rows, indices: range | np.ndarray) -> None:
        super().__init__(rows)
        self._indices, self.shapes = indices, rows.shapes

    def __len__(self) -> int:
        return len(self._indices)

    def _locate(self, index: int) -> tuple[Rows, int]:
        return self._rows, int(self._indices[index])


class RenamedRows(RowsView):
    def __init__(self, rows: Rows, renames: Callable[[Sequence[str]], Mapping[str, str]]) -> None:
        """`renames` gives {old name: new name} for a row with the given columns."""
        super().__init__(rows)
        self._names = cache(lambda shape: tuple(renames(shape).get(name, name) for name in shape))
        for shape, place in rows.shapes.items():
            self.shapes.setdefault(self._names(shape), place)

    def __getitem__(self, index: int) -> Row:
        row = self._rows[index]
        return dict(zip(self._names(tuple(row)), row.values(), strict=True))
