"""Open a text file in whichever encoding it was saved."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO, TextIO

from umbel.errors import InputError, suggestion

_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# In text decoded with "surrogateescape". Western text has no long runs of accented letters.
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_OTHER_SCRIPT = re.compile("[\udcc0-\udcff]{5}")
_UTF8 = re.compile("[^\x00-\x7f\udc80-\udcff]")


@contextmanager
def open_text(path: Path, key: str, encoding: str | None = None) -> Iterator[TextIO]:
    """`path` as text, with every line ending read as a newline. `key` says who asked for it."""
    try:
        with path.open("rb") as raw:
            encoding = _known(encoding, key) if encoding else _encoding(raw, path)
        with path.open(encoding=encoding) as file:
            yield file
    except FileNotFoundError:
        raise missing_file(path, key) from None
    except OSError as error:
        raise InputError(f"{key}: cannot read {path}: {error.strerror}. Name a file.") from None
    except UnicodeError as error:
        raise InputError(f"{path}: not readable as text ({error}). Save it as UTF-8.") from None


def missing_file(path: Path, key: str) -> InputError:
    neighbours = {other.name: other for other in path.parent.glob("*")}
    return InputError(
        f"{key}: there is no file {path}. Correct the path, which is relative to {Path.cwd()}."
        + suggestion(path.name, neighbours)
    )


def _known(encoding: str, key: str) -> str:
    try:
        name = codecs.lookup(encoding).name
    except LookupError:
        raise InputError(f"{key}: {encoding!r} is no encoding. Write one such as cp1251.") from None
    return "utf-8-sig" if name == "utf-8" else name


def _encoding(raw: BinaryIO, path: Path) -> str:
    head = raw.read(4096)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if head.count(0) > len(head) / 4:  # UTF-16 without its mark
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    if 0 in head:
        raise InputError(f"{path}: this is not a text file. Save it as UTF-8 text.")
    raw.seek(0)
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    line = 1
    first_lines: dict[re.Pattern[str], int] = {}
    for block in chain(iter(partial(raw.read, 2**20), b""), [b""]):
        text = decoder.decode(block, final=not block)
        for kind in () if text.isascii() else {_NOT_UTF8, _UTF8} - first_lines.keys():
            if found := kind.search(text):
                first_lines[kind] = line + text.count("\n", 0, found.start())
        if len(first_lines) == 2:
            raise InputError(
                f"{path}, line {first_lines[_NOT_UTF8]}: not UTF-8, though line "
                f"{first_lines[_UTF8]} is, so the file mixes encodings. Save all of it as UTF-8."
            )
        if _NOT_UTF8 in first_lines and (run := _OTHER_SCRIPT.search(text)):
            raise InputError(
                f"{path}, line {line + text.count(chr(10), 0, run.start())}: not UTF-8, and it "
                "does not read as Windows-1252. Save it as UTF-8, or give the source an `encoding`."
            )
        line += text.count("\n")
    return "cp1252" if _NOT_UTF8 in first_lines else "utf-8-sig"
