"""Which processes see a folder of rank 0's."""

import secrets
from contextlib import suppress
from pathlib import Path

from umbel.distributed.world import World
from umbel.system.atomic import remove, writing


def ranks_without(world: World, folder: Path) -> list[int]:
    """Those for which that path is another folder, or one that they cannot write to."""
    if world.size == 1:
        return []

    def make() -> Path:
        with writing(folder):
            (made := folder.absolute() / f".seen-{secrets.token_hex(8)}").mkdir(parents=True)
        return made

    def sign() -> None:
        with suppress(OSError):
            (place / str(world.rank)).touch()

    place = world.on_main(make)
    try:
        world.together(sign)
        return world.on_main(
            lambda: [n for n in range(world.size) if not (place / str(n)).exists()]
        )
    finally:
        if world.is_main:
            remove(place)
