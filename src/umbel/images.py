"""An image, and how it stands in text and among token ids.

In messages an image is a short mark, so that templates, logs and tools need know only text. Among
ids it is a run of `ImageToken`, which equal only those of the same image. Whatever shares work by
comparing ids therefore tells two images apart, though the model has one placeholder id for all.
"""

import hashlib
import re
from collections.abc import Callable, Iterable
from typing import Any, Self
from weakref import WeakValueDictionary

MARK = re.compile(r"⟦image ([0-9a-f]{16})⟧")


class Image:
    """It holds the means to read its pixels, and not the pixels. Make one with `image_of`."""

    def __init__(self, digest: str, size: tuple[int, int], pixels: Callable[[], Any]) -> None:
        self.digest, self.size, self.pixels = digest, size, pixels

    @property
    def mark(self) -> str:
        """It stands for this image for as long as something holds the image."""
        return f"⟦image {self.digest}⟧"

    def __deepcopy__(self, _memo: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        return image_of, (self.pixels(),)


_ALIVE: WeakValueDictionary[str, Image] = WeakValueDictionary()


def image_of(pixels: Any, read_again: Callable[[], Any] | None = None) -> Image:
    """`pixels` is a PIL image in RGB. Equal pixels give the same object."""
    digest = hashlib.sha256(repr(pixels.size).encode() + pixels.tobytes()).hexdigest()[:16]
    return _ALIVE.setdefault(digest, Image(digest, pixels.size, read_again or (lambda: pixels)))


def split_at_images(text: str) -> list[str | Image]:
    """No piece is empty. A mark of no image stays text."""
    pieces: list[str | Image] = []
    start = 0
    for match in MARK.finditer(text):
        if image := _ALIVE.get(match[1]):
            pieces += [text[start : match.start()], image]
            start = match.end()
    return [piece for piece in (*pieces, text[start:]) if piece]


class ImageToken(int):
    """The model's placeholder id, where it stands for row `number` of an image's features."""

    image: Image
    number: int

    def __new__(cls, token_id: int, image: Image, number: int) -> Self:
        token = super().__new__(cls, token_id)
        token.image, token.number = image, number
        return token

    def __getnewargs__(self) -> Any:
        return int(self), self.image, self.number

    def __hash__(self) -> int:
        return hash(_key(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageToken) and _key(self) == _key(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: int) -> bool:
        return _key(self) < _key(other)

    def __gt__(self, other: int) -> bool:
        return _key(self) > _key(other)


def _key(token: int) -> tuple[int, str, int]:
    if isinstance(token, ImageToken):
        return int(token), token.image.digest, token.number
    return token, "", 0


def images_in(ids: Iterable[int]) -> list[Image]:
    """In order, and each as often as it comes."""
    return [token.image for token in ids if type(token) is ImageToken and not token.number]


def has_images(ids: Iterable[int]) -> bool:
    return ImageToken in map(type, ids)
