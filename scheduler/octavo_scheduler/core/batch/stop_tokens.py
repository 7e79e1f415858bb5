"""The sampled tokens that may end a running sequence."""

from collections import Counter
from itertools import compress, count

from octavo_common import wire


class StopTokens:
    """The union of the running sequences' stop ids, so that one pass checks a step's tokens."""

    def __init__(self) -> None:
        self._num_users = Counter[frozenset[int]]()  # of each distinct set
        self._num_sets = Counter([wire.NO_TOKEN])  # that each token is in

    def add(self, stop_ids: frozenset[int]) -> None:
        self._num_users[stop_ids] += 1
        if self._num_users[stop_ids] == 1:
            self._num_sets.update(stop_ids)

    def remove(self, stop_ids: frozenset[int]) -> None:
        self._num_users[stop_ids] -= 1
        if not self._num_users[stop_ids]:
            del self._num_users[stop_ids]
            for token in stop_ids:
                self._num_sets[token] -= 1
                if not self._num_sets[token]:
                    del self._num_sets[token]

    def find(self, tokens: list[int]) -> list[int]:
        """The indexes of the tokens that failed, or that would stop some running sequence."""
        if self._num_sets.keys().isdisjoint(tokens):
            return []
        return list(compress(count(), map(self._num_sets.__contains__, tokens)))
