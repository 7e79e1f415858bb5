"""Sorts the scheduler's arrays of tokens into a stream for each choice."""

import time
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice, repeat
from operator import attrgetter

from octavo_scheduler.messages import Tokens
from octavo_scheduler.outputs import NO_DETAILS, TokenDetails

_exhaust = deque[object](maxlen=0).extend  # runs an iterator to its end
_ids_of = attrgetter("ids")
_is_watched = attrgetter("is_watched")


def _ignore(details: TokenDetails) -> None:
    pass


class Stream:
    """The tokens that have arrived for one choice, until its answer takes them.

    `notify` is called after a token that has details, and after any arrival while `is_watched`.
    """

    __slots__ = ("ids", "is_watched", "last_arrival", "notify")

    def __init__(self, notify: Callable[[TokenDetails], None]) -> None:
        self.ids = array("i")
        self.last_arrival = 0.0
        self.is_watched = True
        self.notify = notify

    def close(self) -> None:
        """Breaks the reference cycle through `notify`, so that the answer is freed at once."""
        self.notify = _ignore


class StreamTable:
    """Each running request's streams, at the numbers by which the scheduler knows them."""

    def __init__(self) -> None:
        self._streams: list[Stream] = []  # a list is much quicker to search than a dict
        self._free: list[int] = []
        self._numbers: dict[str, list[int]] = {}  # by request

    def add(self, request_id: str, streams: Sequence[Stream]) -> list[int]:
        """Returns the streams' numbers."""
        numbers = self._numbers[request_id] = []
        for stream in streams:
            number = self._free.pop() if self._free else len(self._streams)
            self._streams[number : number + 1] = [stream]
            numbers.append(number)
        return numbers

    def remove(self, request_id: str) -> None:
        """Frees the request's numbers. Call it at `Ended`, since tokens may arrive until then."""
        self._free += self._numbers.pop(request_id)

    def deliver(self, tokens: Tokens) -> None:
        """Appends each token to its stream.

        The loops over tokens run inside `map`, so a token that notifies nobody runs no Python.
        """
        streams = list(map(self._streams.__getitem__, array("i", tokens.streams)))
        _exhaust(map(setattr, streams, repeat("last_arrival"), repeat(time.monotonic())))
        appends = map(array.append, map(_ids_of, streams), array("i", tokens.ids))
        num_appended = 0
        for index, details in sorted(tokens.details.items()):
            _exhaust(islice(appends, index + 1 - num_appended))
            num_appended = index + 1
            streams[index].notify(details)
        _exhaust(appends)
        for stream in filter(_is_watched, streams):
            stream.notify(NO_DETAILS)
