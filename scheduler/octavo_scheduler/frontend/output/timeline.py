"""Where a request's time went, and where it ran. Its log line and its trace are made from this."""

import time
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from octavo_scheduler.transitions import Admitted, Interrupted, Transition


class Phase(NamedTuple):
    """A stretch of a request's life: queue, prefill, decode, preempted or moving."""

    name: str
    worker_id: str  # empty in the queue; while preempted or moving, the worker that it left
    start: float
    end: float


class Timeline:
    """A request's phases, which follow one another from its arrival to its end.

    An interruption lasts as long as the caller sees it: from the last token before it to the first
    after it. So it includes noticing a lost worker, and computing the tokens again.
    """

    def __init__(self, arrival: float) -> None:
        self._starts = [("queue", "", arrival)]
        self._last_token = 0.0
        self._is_decoding = False
        self.worker_id = ""  # the last worker that ran the request
        self.counts = Counter[str]()  # of phases, by name

    def note(self, transition: Transition) -> None:
        match transition:
            case Admitted():
                self.worker_id = transition.worker_id
                if not self._last_token:
                    self._begin("prefill", time.monotonic())
            case Interrupted():
                start = self._last_token if self._is_decoding else time.monotonic()
                self._begin(transition.cause.value, start)

    def note_token(self, arrival: float) -> None:
        self._last_token = max(self._last_token, arrival)
        if not self._is_decoding:
            self._begin("decode", self._last_token)

    def phases(self, end: float) -> Iterator[Phase]:
        for (name, worker_id, start), (*_, stop) in pairwise([*self._starts, ("", "", end)]):
            yield Phase(name, worker_id, start, max(start, stop))

    def _begin(self, name: str, start: float) -> None:
        self._is_decoding = name == "decode"
        self.counts[name] += 1
        self._starts.append((name, self.worker_id, start))
