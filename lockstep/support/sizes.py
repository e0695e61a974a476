"""Arithmetic on sizes."""


def divide_up(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    return divide_up(size, multiple) * multiple


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.3g} GB"
