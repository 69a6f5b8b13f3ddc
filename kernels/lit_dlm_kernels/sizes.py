"""Rounding sizes up."""


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least that is `count` or more."""
    return 1 << (count - 1).bit_length()
