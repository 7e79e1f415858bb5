"""Spaces out the messages of all streams, once the event loop has no time to spare.

A message costs far more than a token, and one that waits carries every token that has come since.
"""

import time

_LEAST_RATE, _MOST_RATE = 500.0, 20_000.0  # messages a second
_BUSY = 0.8  # of a core
_WINDOW_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 0.25


class MessageBudget:
    def __init__(self) -> None:
        self._rate, self._next_turn = _MOST_RATE, 0.0
        self._window_start, self._used_before = time.monotonic(), time.thread_time()

    def spend(self) -> float:
        """Counts a message. Gives the seconds that its stream should wait before the next."""
        now = time.monotonic()
        if (window := now - self._window_start) > _WINDOW_SECONDS:
            used = time.thread_time()
            if used - self._used_before > _BUSY * window:
                self._rate = max(_LEAST_RATE, self._rate / 2)
            else:  # it doubles in half a second
                self._rate = min(_MOST_RATE, self._rate * 4 ** min(window, 3))
            self._window_start, self._used_before = now, used
        turn = max(self._next_turn, now - _WINDOW_SECONDS) + 1 / self._rate
        self._next_turn = min(turn, now + _LONGEST_PAUSE_SECONDS)
        return max(0.0, self._next_turn - now)
