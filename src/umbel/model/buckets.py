"""Round sizes up to a few, for devices that pay for each new shape."""


def power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def bucket(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16 and so on. At most a third of it is padding."""
    size = power_of_two(count)
    return size * 3 // 4 if size >= 4 and count <= size * 3 // 4 else size


def pieces(count: int, size: int) -> int:
    return -(-count // size)
