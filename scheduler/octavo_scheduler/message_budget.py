"""Spaces out the messages of all streams, once they would take most of a core.

A message costs far more than a token, and one that waits carries every token that has come since.
"""

import time

_MESSAGES_A_SECOND = 5000
_BURST_SECONDS = 0.2


class MessageBudget:
    def __init__(self) -> None:
        self._next_turn = 0.0

    def spend(self) -> float:
        """Counts a message. Gives the seconds that its stream should wait before the next."""
        now = time.monotonic()
        self._next_turn = max(self._next_turn, now - _BURST_SECONDS) + 1 / _MESSAGES_A_SECOND
        return max(0.0, self._next_turn - now)
