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
    worker_id: str  # empty in the queue; while preempted or moving, the one that it has left
    start: float
    end: float


class Timeline:
    """A request's phases, which follow one another from its arrival to its end."""

    def __init__(self, arrival: float) -> None:
        self._starts = [("queue", "", arrival)]
        self._has_token = False
        self.worker_id = ""  # the last that has run it
        self.counts = Counter[str]()  # of phases, by name

    def note(self, transition: Transition) -> None:
        match transition:
            case Admitted():
                self.worker_id = transition.worker_id
                self._begin("decode" if self._has_token else "prefill")
            case Interrupted():
                self._begin(transition.cause.value)

    def note_first_token(self) -> None:
        self._has_token = True
        if self._starts[-1][0] == "prefill":
            self._begin("decode")

    def phases(self, end: float) -> Iterator[Phase]:
        for (name, worker_id, start), (*_, stop) in pairwise([*self._starts, ("", "", end)]):
            yield Phase(name, worker_id, start, max(start, stop))

    def _begin(self, name: str) -> None:
        self.counts[name] += 1
        self._starts.append((name, self.worker_id, time.monotonic()))
