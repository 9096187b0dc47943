"""What a launcher has told this process, before there is a world or torch."""

import os


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))
