"""Read an image, in any form that data holds one, as a person sees it."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np
import PIL.Image
import requests
from PIL import ImageCms, ImageOps

from umbel.errors import InputError, brief, first_line
from umbel.images import Image, image_of

_SECONDS, _MOST_BYTES = 30, 2**28
_BLOCK_KEYS = "bytes", "image", "image_url", "url", "path"


@dataclass(frozen=True)
class ImageReader:
    most_pixels: int
    fetches: bool  # from URLs

    def read(self, value: Any, place: str, folder: Path | None = None) -> Image:
        """A relative path is looked for in `folder`, and then in the working one."""
        while isinstance(value, Mapping) and (inner := _held_by(value)) is not None:
            value = inner
        name = brief(str(value), 80) if isinstance(value, str | PathLike) else "the image"
        try:
            source = self._source(value, place, folder)
            again = partial(self._pixels, source, f"{place}: {name}")
            return image_of(again(), again)
        except (OSError, ValueError, SyntaxError, TypeError) as error:
            is_unknown = isinstance(error, PIL.UnidentifiedImageError)
            cause = "it is in no format that Pillow knows" if is_unknown else first_line(error)
            raise InputError(
                f"{place}: cannot read {name}: {cause}. Replace it, or remove the row."
            ) from None

    def _source(self, value: Any, place: str, folder: Path | None) -> Any:
        """A file, the bytes of one, or a PIL image."""
        if isinstance(value, PIL.Image.Image | bytes):
            return value
        if isinstance(value, np.ndarray):
            return PIL.Image.fromarray(value)
        if not isinstance(value, str | PathLike):
            raise InputError(
                f"{place}: {brief(value)} is no image. Give a path, a file's bytes or a PIL image."
            )
        if (text := str(value).strip()).startswith("data:"):
            with urlopen(text) as decoded:
                return decoded.read()
        if text.lower().startswith(("http://", "https://")):
            return self._fetched(text, place)
        spellings = dict.fromkeys([text, text.replace("\\", "/")])
        paths = [
            base / Path(each).expanduser()
            for base in (folder, Path())
            if base
            for each in spellings
        ]
        if not (found := next(filter(Path.is_file, paths), None)):
            raise InputError(
                f"{place}: there is no image file {brief(str(paths[0]), 200)}. Correct the path, "
                "which starts at the data file's folder."
            )
        return found.absolute()

    def _fetched(self, url: str, place: str) -> bytes:
        if not self.fetches:
            raise InputError(
                f"{place}: the image {brief(url, 80)} is a URL. Download it, or if the data is to "
                "be trusted with this machine's network, set data.image_urls = true."
            )
        with requests.get(url, timeout=_SECONDS, stream=True) as response:
            response.raise_for_status()
            if len(content := response.raw.read(_MOST_BYTES + 1, True)) > _MOST_BYTES:
                raise ValueError(f"it has over {_MOST_BYTES:,} bytes")
        return content

    def _pixels(self, source: Any, what: str) -> PIL.Image.Image:
        if isinstance(source, PIL.Image.Image):
            return self._as_seen(source, what)
        try:
            with PIL.Image.open(
                io.BytesIO(source) if isinstance(source, bytes) else source
            ) as file:
                return self._as_seen(file, what)
        except PIL.Image.DecompressionBombError:
            raise InputError(f"{what} has more pixels than Pillow will read. Shrink it.") from None

    def _as_seen(self, image: PIL.Image.Image, what: str) -> PIL.Image.Image:
        """Upright, in RGB, and on white where it is transparent."""
        if (count := image.width * image.height) > self.most_pixels:
            raise InputError(
                f"{what} has {count:,} pixels, over data.max_image_pixels = {self.most_pixels:,}. "
                "Shrink it, or raise that."
            )
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # of 16 bits, which converting would clip to 8
            image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
            srgb = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
                or image
            )
        if image.has_transparency_data:
            white = PIL.Image.new("RGBA", image.size, "white")
            image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def has_own_image(block: Mapping[str, Any]) -> bool:
    return _held_by(block) is not None


def _held_by(table: Mapping[str, Any]) -> Any:
    """Of a block of content, or of a cell as `datasets` stores it."""
    return next((table[key] for key in _BLOCK_KEYS if table.get(key) is not None), None)
