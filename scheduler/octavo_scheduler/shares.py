"""A shared limit that no single team can use up."""

from collections import Counter


class Shares:
    """Counts what each team holds.

    Past the limit, a team may still take its equal share, while the total is under twice the limit.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held = Counter[str]()
        self._total = 0

    def try_take(self, team: str, amount: int = 1) -> bool:
        total = self._total + amount
        share = self._limit / (len(self._held) + (team not in self._held))
        is_within_share = self._held[team] + amount <= share and total <= 2 * self._limit
        if total > self._limit and not is_within_share:
            return False
        self._held[team] += amount
        self._total = total
        return True

    def give_back(self, team: str, amount: int = 1) -> None:
        self._total -= amount
        self._held[team] -= amount
        if not self._held[team]:
            del self._held[team]
