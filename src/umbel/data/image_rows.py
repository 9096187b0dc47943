"""Put a row's images into its prompt, where TRL puts them."""

import ast
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from umbel.data.conversations import as_turns, image_blocks, is_image_block, text_of
from umbel.data.image_files import ImageReader, has_own_image
from umbel.data.image_processor import ImageProcessor
from umbel.errors import InputError
from umbel.groups import Messages, Row
from umbel.images import MARK, Image, split_at_images
from umbel.system.terminal import counted

COLUMNS = "images", "image"  # the first that a row has
_IN_FILE = re.compile(r"(.*?), (?:line|row|item|sheet) ")


class Attached(NamedTuple):
    prompt: str | Messages  # with a mark for each image
    images: list[Image]  # to be held for as long as the marks are to stand for them


class RowImages:
    def __init__(
        self, processor: ImageProcessor | None, reader: ImageReader, ignored: Collection[str]
    ) -> None:
        """There is no `processor` if the model reads only text."""
        self.processor, self._reader, self.has_read = processor, reader, False
        self._ignored = ignored

    def is_read(self, column: str) -> bool:
        """Whether the model is given that column's images."""
        return bool(self.processor) and _spelled(column) in COLUMNS and column not in self._ignored

    def refuse(self) -> None:
        """For a model that has been loaded without its tower."""
        if self.has_read:
            raise InputError(
                "model: the data has images, but the model or its adapter is of the class that "
                "reads only text. Load it with AutoModelForImageTextToText, or name its folder."
            )
        self.processor = None

    def read(self, value: Any, place: str, folder: Path | None = None) -> Image:
        self.has_read = True
        return self._reader.read(value, place, folder)

    def attach(
        self, prompt: str | Messages, row: Row, place: str, read: Collection[str]
    ) -> Attached:
        """`read` are the columns that the prompt takes as text."""
        turns = as_turns(prompt)
        if any(MARK.search(text_of(turn)) for turn in turns):
            raise InputError(
                f"{place}: the prompt names an image as a run's log does, and a log holds no "
                "images. Train on the rows that the run was given."
            )
        listed, blocks = self._listed(row, read), [*image_blocks(turns)]
        if not listed and not blocks:
            return Attached(prompt, [])
        if not self.processor:
            raise InputError(
                f"{place}: the prompt has an image, but the model reads only text. Name a "
                "vision-language model, or remove the image."
            )
        wanted = [block for block in blocks if not has_own_image(block)]
        if blocks and len(wanted) != len(listed) and (wanted or len(blocks) != len(listed)):
            raise InputError(
                f"{place}: the prompt has {counted(len(wanted), 'place')} for an image, but the "
                f"row has {counted(len(listed), 'image')}. Make them agree."
            )
        rest = iter(listed)
        values = [block if has_own_image(block) else next(rest) for block in blocks] or listed
        folder = Path(found[1]).parent if (found := _IN_FILE.match(place)) else None
        images = [self.read(value, place, folder) for value in values]
        marks = [image.mark for image in images]
        turns = _in_blocks(turns, marks) if blocks else _in_text(turns, marks, self.processor.token)
        if any(self.processor.token in text_of(turn) for turn in turns):
            raise InputError(
                f"{place}: the prompt's text has {self.processor.token}, the model's token for an "
                "image, but not once for each image. Remove it."
            )
        return Attached(text_of(turns[0]) if isinstance(prompt, str) else turns, images)

    def _listed(self, row: Row, read: Collection[str]) -> list[Any]:
        own = sorted(filter(self.is_read, row), key=lambda name: COLUMNS.index(_spelled(name)))
        for column in (name for name in own if name not in read):
            value = row[column]
            value = _listed_in_cell(value) if isinstance(value, str) else value
            values = value if isinstance(value, list | tuple) else [value]
            if found := [each for each in values if not _is_blank(each)]:
                return found
        return []


NO_IMAGES = RowImages(None, ImageReader(0, False), ())


def with_pictures(messages: str | Messages) -> str | Messages:
    """As TRL gives them to a reward: if there are images, all content is typed blocks, with PIL
    images among them."""
    pieces = [split_at_images(text_of(turn)) for turn in as_turns(messages)]
    if not any(isinstance(piece, Image) for each in pieces for piece in each):
        return messages

    def block(piece: str | Image) -> dict[str, Any]:
        if isinstance(piece, str):
            return {"type": "text", "text": piece}
        return {"type": "image", "image": piece.pixels()}

    pairs = zip(as_turns(messages), pieces, strict=True)
    return [turn | {"content": [*map(block, each)]} for turn, each in pairs]


def _spelled(column: Any) -> str:
    return str(column).strip().casefold()


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _listed_in_cell(text: str) -> Any:
    """A CSV file holds a list as text."""
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(text.strip()) if text.lstrip().startswith("[") else text
    return text


def _in_blocks(turns: Messages, marks: list[str]) -> Messages:
    rest = iter(marks)

    def marked(content: Any) -> Any:
        if not isinstance(content, list | tuple):
            return content
        return [{"type": "text", "text": next(rest)} if is_image_block(p) else p for p in content]

    return [turn | {"content": marked(turn.get("content"))} for turn in turns]


def _in_text(turns: Messages, marks: list[str], token: str) -> Messages:
    """Where the text has the model's token for each, or else before the first user's words."""
    if sum(text_of(turn).count(token) for turn in turns) == len(marks):
        rest = iter(marks)
        return [
            turn | {"content": re.sub(re.escape(token), lambda _: next(rest), text_of(turn))}
            if token in text_of(turn)
            else turn
            for turn in turns
        ]
    first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
    opened = first | {"content": "".join(marks) + text_of(first)}
    return [opened if turn is first else turn for turn in turns]
