"""Rows from delimited text as spreadsheets and people save it. Every value stays text."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from umbel.data.columns import folded
from umbel.data.limits import ROW_CHARACTERS, bounded_lines, too_big
from umbel.errors import InputError
from umbel.groups import Row

_LINES_EXAMINED = 100


class _Header(NamedTuple):
    rank: tuple[int, ...]
    delimiter: str
    lines_above: int


def csv_rows(
    file: TextIO,
    path: Path,
    delimiter: str | None,
    wanted: Collection[str],
    note: Callable[[str], None],
) -> Iterator[tuple[int, Row]]:
    """Each row, with the line on which it starts."""
    lines = bounded_lines(file, path)
    head = list(islice(lines, _LINES_EXAMINED))
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\n?', head[0])):  # Excel's hint
        delimiter, head[0] = delimiter or declared[1], "\n"
    usual = "\t,;|" if path.suffix.lower() in (".tsv", ".tab") else ",;\t|"
    candidates = [_find_header(head, each, wanted) for each in delimiter or usual]
    header = max(candidates, key=lambda candidate: candidate.rank)
    if any(line.strip(f"{header.delimiter} \n") for line in head[: header.lines_above]):
        note(
            f"{path}, line {header.lines_above + 1}: this is the header. What is above is not data."
        )

    records = _records(chain(head[header.lines_above :], lines), header, head, path)
    _, cells = next(records, (0, []))
    names = [cell.strip().strip("\ufeff\u200b") for cell in cells]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            place = f"{path}, line {header.lines_above + 1}"
            raise InputError(f"{place}: {count} columns are named {name!r}. Rename one.")
    width = max((n + 1 for n, name in enumerate(names) if name), default=0)
    for line, cells in records:
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {width}. Put quotes "
                f"around text that holds {header.delimiter!r} or a line break, or remove the line."
            )
        if width > 1 and [cell.strip().strip("\ufeff") for cell in cells[:width]] == names[:width]:
            note(f"{path}, line {line}: this repeats the header, and is not data.")
        else:
            named = zip(names[:width], cells, strict=False)
            yield line, {name or f"column_{n}": cell for n, (name, cell) in enumerate(named, 1)}


def _find_header(head: list[str], delimiter: str, wanted: Collection[str]) -> _Header:
    """The line that names most wanted columns, or else the first as wide as most lines are."""
    parsed = []
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):
        index = 0
        for cells in reader:
            if filled := [cell for cell in cells if cell.strip()]:
                parsed.append((index, cells, filled))
            index = reader.line_num
    if not parsed:
        return _Header((0,), delimiter, 0)
    ((width, agreeing),) = Counter(len(cells) for _, cells, _ in reversed(parsed)).most_common(1)
    names = set(map(folded, wanted))

    def rank(record: tuple[int, list[str], list[str]]) -> tuple[int, ...]:
        _, cells, filled = record
        matches = len(names.intersection(map(folded, filled)))
        is_wide = len(filled) > 1 and (bool(matches) or len(cells) == width)
        return matches, is_wide, agreeing if is_wide and not matches else 0

    best = max(parsed, key=rank)
    return _Header(rank(best), delimiter, best[0])


def _records(
    lines: Iterator[str], header: _Header, head: list[str], path: Path
) -> Iterator[tuple[int, list[str]]]:
    """The header's cells and then each row's, passing over empty rows."""
    first = "".join(head[header.lines_above : header.lines_above + 1])
    spaced = 0 < first.count(header.delimiter) == first.count(f"{header.delimiter} ")
    # Tab-separated files often leave quotes as they are: "Stop," he said.
    quoted = header.delimiter != "\t" or not _quotes_are_text(head[header.lines_above :])
    csv.field_size_limit(max(csv.field_size_limit(), ROW_CHARACTERS))
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        skipinitialspace=spaced,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    line = header.lines_above + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = header.lines_above + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_big(f"{path}, line {line}") from None
        raise InputError(
            f"{path}, line {line}: a quoted cell is not closed properly ({error}). "
            'Close it, and write a quote inside it as "".'
        ) from None


def _quotes_are_text(lines: list[str]) -> bool:
    try:
        list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error:
        return len({line.count("\t") for line in lines if line.strip()}) == 1
    return False
