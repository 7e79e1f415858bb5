"""The requests that are not running: fair between teams, and by priority and age within one."""

import heapq
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator
from itertools import chain
from operator import attrgetter

from octavo_scheduler.core.policy.fair_share import Turns
from octavo_scheduler.core.request.account import Account
from octavo_scheduler.core.request.state import RequestState, SortKey, Status
from octavo_scheduler.teams import Team

by_turn = attrgetter("account.turn", "sort_key")
_by_sort_key = attrgetter("sort_key")
_by_shedding_order = attrgetter("params.priority", "sort_key")


class WaitingQueue:
    """All workers' waiting and preempted requests. Each is in one of three parts:

    - unplaced: placement has yet to find it a worker.
    - `placed`: a worker has reserved room for it, and will admit it in a coming step.
    - `stranded`: no present worker would take it, so placement need not look at it.
    """

    def __init__(self, max_size: int, priority_aging: float) -> None:
        self._max_size = max_size
        self._priority_aging = priority_aging
        self.accounts = defaultdict[str, Account](Account)  # by the team's name
        self._turns = Turns()  # of the teams with unplaced requests
        self._unplaced = defaultdict[Account, list[RequestState]](list)  # each by sort key
        self.num_unplaced = 0
        self.placed: dict[RequestState, None] = {}  # dicts serve as sets with a repeatable order
        self.stranded: dict[RequestState, None] = {}
        # Each team's requests that have never run. The next to be shed comes last.
        self._never_run = defaultdict[Account, list[RequestState]](list)
        self._num_never_run = 0
        self._empty_slots = Counter[RequestState]()  # the slots kept empty for each request
        self.num_arrivals = 0

    def __len__(self) -> int:
        return self.num_unplaced + len(self.placed) + len(self.stranded)

    def __iter__(self) -> Iterator[RequestState]:
        return chain(self.placed, *self._unplaced.values(), self.stranded)

    def sort_key(self, priority: int, arrival: float) -> SortKey:
        """The arrival time, plus a delay for each level of priority.

        A request thus ends up ahead of newer ones of any priority, although its key never changes.
        """
        self.num_arrivals += 1
        return arrival + priority * self._priority_aging, self.num_arrivals

    def follow(self, team: Team) -> None:
        """Takes the team's weight and priority, which may have changed."""
        account = self.accounts[team.name]
        has_moved = account.priority != team.priority
        account.priority, account.token_cost = team.priority, 1 / team.weight
        if has_moved:  # its count means nothing beside the teams of another priority
            account.served = account.idle = 0
            self._turns.catch_up(account)
        self._turns.update(account)

    def add(self, request: RequestState, *, is_stranded: bool = False) -> None:
        account = request.account
        if request.status is Status.WAITING:
            if not self._unplaced[account]:
                self._turns.catch_up(account)
            insort(self._never_run[account], request, key=_by_shedding_order)
            self._num_never_run += 1
        if is_stranded:
            self.stranded[request] = None
        else:
            self._add_unplaced(request)

    def remove(self, request: RequestState) -> None:
        """Removes a request. For a placed one, call `note_stopped` when it has stopped running."""
        request.account.idle += self._empty_slots.pop(request, 0) * request.account.token_cost
        if request in self.placed:
            del self.placed[request]
        elif request in self.stranded:
            del self.stranded[request]
        else:
            self._remove_unplaced(request)
        if request.status is Status.WAITING:
            _remove_sorted(self._never_run[request.account], request, _by_shedding_order)
            self._num_never_run -= 1

    def in_turn(self) -> Generator[RequestState, None, None]:
        """The unplaced requests, in an order that follows each placement. Close it afterwards."""
        num_passed = Counter[Account]()
        try:
            while self._turns:
                account = self._turns.first()
                requests = self._unplaced[account]
                while num_passed[account] < len(requests):
                    yield (request := requests[num_passed[account]])
                    if request in self.placed:
                        break
                    num_passed[account] += 1
                else:
                    self._turns.discard(account)
        finally:
            for account in num_passed:
                self._turns.add(account)

    def mark_placed(self, request: RequestState) -> None:
        self._remove_unplaced(request)
        self.placed[request] = None
        self._turns.advance_to(request.account)
        request.account.num_sequences += request.params.width

    def mark_unplaced(self, request: RequestState) -> None:
        del self.placed[request]
        self.note_stopped(request)
        self._add_unplaced(request)

    def note_empty_slots(self, request: RequestState, count: int) -> None:
        """Counts the slots that a step kept empty while this wide request waited for more.

        The team pays when the request leaves the queue. Paying sooner would cost it its turn.
        """
        if len(self._turns) > 1:
            self._empty_slots[request] += count

    def note_stopped(self, request: RequestState) -> None:
        """Returns the advance of a request that has lost its place on a worker."""
        request.account.num_sequences -= request.params.width
        self._turns.update(request.account)
        if not self._turns:  # nobody waits, so its tokens were taken from no other team
            self._turns.advance_to(request.account)

    def mark_stranded(self, is_stranded: Callable[[RequestState], bool]) -> None:
        """Decides anew which of the requests that are not placed are stranded."""
        for request in [each for each in self if each not in self.placed]:
            if is_stranded(request) == (request in self.stranded):
                continue
            if request in self.stranded:
                del self.stranded[request]
                self._add_unplaced(request)
            else:
                self._remove_unplaced(request)
                self.stranded[request] = None

    def overflow(self) -> list[RequestState]:
        """The requests to shed if too many wait. One that has run is neither counted nor shed.

        Each is the newest, lowest-priority request of the team that then has the most waiting.
        """
        if (excess := self._num_never_run - self._max_size) <= 0:
            return []
        teams = heapq.nlargest(excess, self._never_run.values(), key=_place_of_last)
        ranked = (
            ((count, requests[count - 1].sort_key[1]), requests[count - 1])
            for requests in teams
            for count in range(len(requests), max(0, len(requests) - excess), -1)
        )
        return [request for _, request in heapq.nlargest(excess, ranked)]

    def _add_unplaced(self, request: RequestState) -> None:
        insort(requests := self._unplaced[request.account], request, key=_by_sort_key)
        self.num_unplaced += 1
        if len(requests) == 1:
            self._turns.add(request.account)

    def _remove_unplaced(self, request: RequestState) -> None:
        _remove_sorted(requests := self._unplaced[request.account], request, _by_sort_key)
        self.num_unplaced -= 1
        if not requests:
            self._turns.discard(request.account)


def _place_of_last(requests: list[RequestState]) -> tuple[int, int]:
    """Ranks teams by their waiting requests, and then by how late their last request came."""
    return len(requests), requests[-1].sort_key[1] if requests else 0


def _remove_sorted(
    requests: list[RequestState], request: RequestState, key: "attrgetter[SortKey]"
) -> None:
    del requests[bisect_left(requests, key(request), key=key)]
