"""Integer arithmetic that Python lacks."""


def cdiv(dividend: int, divisor: int) -> int:
    """Division that rounds up."""
    return -(-dividend // divisor)
