"""The requests that wait for a worker, in order of priority and age. All workers share them."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count
from operator import attrgetter

from octavo_scheduler.core.group import Group, Rank

by_rank = attrgetter("rank")


class WaitingQueue:
    def __init__(self, max_size: int, priority_aging: float) -> None:
        self._max_size, self._priority_aging = max_size, priority_aging
        self._groups: list[Group] = []
        self._fresh: set[Group] = set()  # those that have never run
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups)

    def rank(self, priority: int, arrival: float) -> Rank:
        """A level of priority is a head start in time. So nothing starves, and no rank changes."""
        return arrival + priority * self._priority_aging, next(self._arrivals)

    def add(self, group: Group) -> None:
        insort(self._groups, group, key=by_rank)
        if not group.has_run:
            self._fresh.add(group)

    def remove(self, group: Group) -> None:
        del self._groups[bisect_left(self._groups, group.rank, key=by_rank)]
        self._fresh.discard(group)

    def overflow(self) -> Group | None:
        """If too many wait: the newest of the lowest priority. Preempted ones do not count."""
        if len(self._fresh) <= self._max_size:
            return None
        return max(self._fresh, key=lambda group: (group.params.priority, group.rank))
