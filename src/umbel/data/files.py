"""Find a source's files, tell what each one is, and read its rows."""

import glob
import json
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from umbel.config.data import SourceConfig
from umbel.data.csv_files import csv_rows
from umbel.data.json_files import json_values
from umbel.data.limits import bounded_lines
from umbel.data.rows import Numbered, as_row
from umbel.errors import InputError
from umbel.textfiles import open_text

_SUFFIXES = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "csv"),
    **dict.fromkeys([".txt", ".text"], "text"),
    ".parquet": "parquet",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}
_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")


def is_data_file(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def matching_files(pattern: str) -> list[Path]:
    found = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    return sorted(path for path in found if path.is_file())


def folder_files(folder: Path) -> list[Path]:
    """The data files under `folder`. Beside other formats, `.txt` files are taken to be notes."""
    files = list(filter(is_data_file, matching_files(f"{glob.escape(str(folder))}/**/*")))
    return [path for path in files if _SUFFIXES[path.suffix.lower()] != "text"] or files


def by_split(files: list[Path], folder: Path) -> dict[str, list[Path]]:
    """The files whose names say which split they are, such as `test-00001.parquet`."""
    splits: dict[str, list[Path]] = {}
    for path in files:
        if named := _SPLIT_IN_NAME.search(str(path.relative_to(folder)).lower()):
            splits.setdefault(named[0], []).append(path)
    return splits


def read_file(
    path: Path, source: SourceConfig, wanted: Collection[str], note: Callable[[str], None]
) -> Iterator[Numbered]:
    start = _first_bytes(path)
    if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        yield from _parquet_rows(path)
        return
    for magic, cause in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InputError(f"{path}: this is {cause}.")
    with open_text(path, "data", source.encoding) as file:
        kind = _kind(file, path) if source.format == "auto" else source.format
        values: Iterator[tuple[int, Any]]
        if kind == "json":
            values = json_values(file, path, wanted)
        elif kind == "csv":
            values = csv_rows(file, path, source.delimiter, wanted, note)
        else:
            column = "text" if "text" in wanted else "prompt"
            lines = enumerate(bounded_lines(file, path), 1)
            values = ((n, {column: line.rstrip()}) for n, line in lines if line.strip())
        place = partial("{}, line {}".format, path)
        for line, value in values:
            yield place, line, value if type(value) is dict else as_row(value, place(line))


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(32)
    except OSError as error:
        raise InputError(f"data: cannot read {path}: {error.strerror}. Check it.") from None


def _kind(file: TextIO, path: Path) -> str:
    """JSON is known by its content, whatever the extension says."""
    start = file.read(4096).lstrip()
    file.seek(0)
    by_suffix = _SUFFIXES.get(path.suffix.lower())
    if by_suffix == "json" or re.match(r'(\[\s*)?\{\s*"([^"\\]|\\.)*"\s*:', start):
        return "json"
    if by_suffix is None and start.startswith(("[", "{")):
        return "json"
    if by_suffix is None:
        raise InputError(
            f"{path}: its name does not say what it holds. Give it an extension such as .csv or "
            f'.txt, or write {{ path = {json.dumps(str(path))}, format = "csv" }}.'
        )
    return by_suffix


def _parquet_rows(path: Path) -> Iterator[Numbered]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            place = partial("{}, row {}".format, path)
            yield from ((place, number, row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: not a whole Parquet file ({error}). Write it again.") from None
