"""A set of keys, each of which sets off an action if it stays in the set too long."""

import asyncio
from collections.abc import Callable, Set


class Timers:
    def __init__(self, seconds: float, action: Callable[[str], None]) -> None:
        self._seconds, self._action = seconds, action
        self._handles: dict[str, asyncio.TimerHandle] = {}

    def add(self, key: str) -> None:
        if key not in self._handles:
            loop = asyncio.get_running_loop()
            self._handles[key] = loop.call_later(self._seconds, self._action, key)

    def discard(self, key: str) -> None:
        if handle := self._handles.pop(key, None):
            handle.cancel()

    def set_to(self, keys: Set[str]) -> None:
        for key in self._handles.keys() - keys:
            self.discard(key)
        for key in keys:
            self.add(key)
