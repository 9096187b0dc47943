"""Small copies of the images that a run's log names, for its report."""

import base64
import io
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from umbel.groups import Group
from umbel.images import MARK, images_in
from umbel.store.folder import THUMBNAILS
from umbel.system.atomic import writing

_SIDE, _QUALITY = 160, 70
_MOST_BYTES = 400_000  # of all that one report holds


def save_thumbnails(run: Path, groups: Sequence[Group]) -> None:
    for group in groups:
        for image in images_in(chain(group.prompt.ids, *(each.ids for each in group.completions))):
            if not (path := run / THUMBNAILS / f"{image.digest}.jpg").exists():
                small, data = image.pixels().copy(), io.BytesIO()
                small.thumbnail((_SIDE, _SIDE))
                small.save(data, "JPEG", quality=_QUALITY)
                with writing(path):
                    path.parent.mkdir(exist_ok=True)
                    path.write_bytes(data.getvalue())


def embedded(run: Path, text: str) -> dict[str, str]:
    """By digest, a data URL for each image that `text` names, or for the first ones."""
    found, size = {}, 0
    for digest in dict.fromkeys(MARK.findall(text)):
        if size < _MOST_BYTES and (path := run / THUMBNAILS / f"{digest}.jpg").exists():
            size += len(data := path.read_bytes())
            found[digest] = f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"
    return found
