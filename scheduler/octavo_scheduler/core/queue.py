"""The sequences that wait for a worker, best rank first. All workers share it."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter

from octavo_scheduler.core.sequence import Sequence

by_rank = attrgetter("rank")


class WaitingQueue:
    def __init__(self) -> None:
        self._sequences: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    def add(self, sequence: Sequence) -> None:
        insort(self._sequences, sequence, key=by_rank)

    def remove(self, sequence: Sequence) -> None:
        del self._sequences[bisect_left(self._sequences, sequence.rank, key=by_rank)]
