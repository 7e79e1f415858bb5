"""Fairness between teams, which take turns by their served tokens divided by their weights.

This is the virtual token counter of Sheng et al., "Fairness in Serving Large Language Models".
"""

from bisect import bisect_left, insort
from collections import defaultdict

from octavo_scheduler.core.request.account import Account, Turn


class Turns:
    """The teams that have a request to place, in order.

    Charging an account does not change this order, so a token costs the same with any number of
    teams. An entry is corrected only when it comes to the front.
    """

    def __init__(self) -> None:
        self._order: list[tuple[Turn, int, Account]] = []
        self._entries: dict[Account, tuple[Turn, int, Account]] = {}
        self._num_added = 0
        self._clocks = defaultdict[int, float](float)  # by priority; see `advance_to`

    def __len__(self) -> int:
        return len(self._order)

    def first(self) -> Account:
        while (front := self._order[0])[0] != front[2].turn:
            self.add(front[2])
        return front[2]

    def add(self, account: Account) -> None:
        """Adds the team, or moves it to where it now belongs."""
        self.discard(account)
        self._num_added += 1
        self._entries[account] = entry = account.turn, self._num_added, account
        insort(self._order, entry)

    def discard(self, account: Account) -> None:
        if entry := self._entries.pop(account, None):
            del self._order[bisect_left(self._order, entry[:2])]

    def update(self, account: Account) -> None:
        """Moves a listed team whose turn may have become earlier."""
        if account in self._entries:
            self.add(account)

    def advance_to(self, account: Account) -> None:
        """Makes this team's served tokens the level at which other teams join."""
        self._clocks[account.priority] = max(self._clocks[account.priority], account.served)

    def catch_up(self, account: Account) -> None:
        """Raises an idle team to the level of the others, so that a pause earns no credit.

        The difference also pays off any slots that were kept empty for the team.
        """
        behind = max(0, self._clocks[account.priority] - account.served)
        account.served += behind
        account.idle = max(0, account.idle - behind)
