"""The requests that are not running, in order of priority and age."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from itertools import chain
from operator import attrgetter

from octavo_scheduler.core.sequence_group import SequenceGroup, SortKey, Status

by_sort_key = attrgetter("sort_key")
_by_shedding_order = attrgetter("params.priority", "sort_key")


class WaitingQueue:
    """All workers' waiting and preempted requests. Each is in one of three parts:

    - `unplaced`: placement has yet to find it a worker.
    - `placed`: a worker has reserved room for it, and will admit it in a coming step.
    - `stranded`: no present worker would take it, so placement need not look at it.
    """

    def __init__(self, max_size: int, priority_aging: float) -> None:
        self._max_size = max_size
        self._priority_aging = priority_aging
        self.unplaced: list[SequenceGroup] = []  # by sort key
        self.placed: dict[SequenceGroup, None] = {}  # dicts serve as sets with a repeatable order
        self.stranded: dict[SequenceGroup, None] = {}
        self._never_run: list[SequenceGroup] = []  # the next to be shed comes last
        self.num_arrivals = 0

    def __len__(self) -> int:
        return len(self.unplaced) + len(self.placed) + len(self.stranded)

    def __iter__(self) -> Iterator[SequenceGroup]:
        return chain(self.placed, self.unplaced, self.stranded)

    def sort_key(self, priority: int, arrival: float) -> SortKey:
        """The arrival time, plus a delay for each level of priority.

        A request thus overtakes newer ones of any priority in the end, and its key never changes.
        """
        self.num_arrivals += 1
        return arrival + priority * self._priority_aging, self.num_arrivals

    def add(self, group: SequenceGroup, *, is_stranded: bool = False) -> None:
        if is_stranded:
            self.stranded[group] = None
        else:
            insort(self.unplaced, group, key=by_sort_key)
        if group.status is Status.WAITING:
            insort(self._never_run, group, key=_by_shedding_order)

    def remove(self, group: SequenceGroup) -> None:
        if group in self.placed:
            del self.placed[group]
        elif group in self.stranded:
            del self.stranded[group]
        else:
            _remove_sorted(self.unplaced, group, by_sort_key)
        if group.status is Status.WAITING:
            _remove_sorted(self._never_run, group, _by_shedding_order)

    def mark_placed(self, group: SequenceGroup) -> None:
        _remove_sorted(self.unplaced, group, by_sort_key)
        self.placed[group] = None

    def mark_unplaced(self, group: SequenceGroup) -> None:
        del self.placed[group]
        insort(self.unplaced, group, key=by_sort_key)

    def mark_stranded(self, is_stranded: Callable[[SequenceGroup], bool]) -> None:
        """Decides anew which of the requests that are not placed are stranded."""
        groups = sorted(chain(self.unplaced, self.stranded), key=by_sort_key)
        self.stranded = dict.fromkeys(filter(is_stranded, groups))
        self.unplaced = [group for group in groups if group not in self.stranded]

    def overflow(self) -> list[SequenceGroup]:
        """The requests to shed if too many wait: the newest of the lowest priority.

        A request that has run is neither counted nor shed.
        """
        return self._never_run[self._max_size :]


def _remove_sorted(
    groups: list[SequenceGroup], group: SequenceGroup, key: "attrgetter[SortKey]"
) -> None:
    del groups[bisect_left(groups, key(group), key=key)]
