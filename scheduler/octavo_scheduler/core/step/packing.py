"""The int32 arrays of worker.proto."""

from array import array
from collections.abc import Iterable
from itertools import chain


def pack_ints(values: Iterable[int]) -> bytes:
    return array("i", values).tobytes()


def pack_records(records: Iterable[Iterable[int]]) -> bytes:
    return pack_ints(chain.from_iterable(records))


def all_within(packed: bytes, low: int, end: int) -> bool:
    """Whether every int32 is in [low, end). Reading them as unsigned usually saves a pass."""
    if max(array("I", packed), default=0) < end:
        return True
    values = array("i", packed)
    return low <= min(values) and max(values) < end
