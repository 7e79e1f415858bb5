"""Timeouts, by key."""

import asyncio
from collections.abc import Callable, Set


class Timers:
    """A set of keys. `on_timeout` is called with any key that stays in it for `seconds`."""

    def __init__(self, seconds: float, on_timeout: Callable[[str], None]) -> None:
        self._seconds = seconds
        self._on_timeout = on_timeout
        self._handles: dict[str, asyncio.TimerHandle] = {}

    def add(self, key: str) -> None:
        """Starts the key's timer, unless it is already running."""
        if key not in self._handles:
            loop = asyncio.get_running_loop()
            self._handles[key] = loop.call_later(self._seconds, self._on_timeout, key)

    def discard(self, key: str) -> None:
        if handle := self._handles.pop(key, None):
            handle.cancel()

    def set_to(self, keys: Set[str]) -> None:
        for key in self._handles.keys() - keys:
            self.discard(key)
        for key in keys:
            self.add(key)
