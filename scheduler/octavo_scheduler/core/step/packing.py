"""The int32 arrays of worker.proto."""

from array import array
from collections.abc import Iterable
from itertools import chain


def pack_records(records: Iterable[Iterable[int]]) -> bytes:
    return array("i", chain.from_iterable(records)).tobytes()


def all_within(packed: bytes, low: int, end: int) -> bool:
    values = array("i", packed)
    return not values or (low <= min(values) and max(values) < end)
