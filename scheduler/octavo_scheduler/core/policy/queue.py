"""The requests that wait for a worker, in order of priority and age. All workers share them."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count
from operator import attrgetter

from octavo_scheduler.core.sequence_group import SequenceGroup, SortKey

by_sort_key = attrgetter("sort_key")


class WaitingQueue:
    def __init__(self, max_size: int, priority_aging: float) -> None:
        self._max_size, self._priority_aging = max_size, priority_aging
        self._groups: list[SequenceGroup] = []
        self._fresh: set[SequenceGroup] = set()  # those that have never run
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[SequenceGroup]:
        return iter(self._groups)

    def sort_key(self, priority: int, arrival: float) -> SortKey:
        """A level of priority is a head start in time. So nothing starves, and no rank changes."""
        return arrival + priority * self._priority_aging, next(self._arrivals)

    def add(self, group: SequenceGroup) -> None:
        insort(self._groups, group, key=by_sort_key)
        if not group.has_run:
            self._fresh.add(group)

    def remove(self, group: SequenceGroup) -> None:
        del self._groups[bisect_left(self._groups, group.sort_key, key=by_sort_key)]
        self._fresh.discard(group)

    def overflow(self) -> SequenceGroup | None:
        """If too many wait: the newest of the lowest priority. Preempted ones do not count."""
        if len(self._fresh) <= self._max_size:
            return None
        return max(self._fresh, key=lambda group: (group.params.priority, group.sort_key))
