"""When the clients try a call again. It is the rule of docs/api.md, "Which to retry"."""

import logging
import random
import re
import time
from dataclasses import dataclass

from octavo.errors import Error

log = logging.getLogger("octavo")

RETRY_SECONDS = 60.0

_FIRST_DELAY = 0.05
_LONGEST_DELAY = 1.0
_SERVED_SECONDS = 30  # an attempt this long reached a server, so its failure starts a new outage
_MAX_FRESH_STARTS = 5  # new outages with no progress, since a proxy may cut off every long call
# What gRPC says when it has made no connection.
_NO_CONNECTION = re.compile("failed to connect|resol(ution|ving)|http1|parsing HTTP/2", re.I)


@dataclass
class Patience:
    """How long a client keeps retrying, and whether it has ever reached its server."""

    seconds: float
    has_reached: bool = False


class Attempts:
    """The attempts at one call. They end at its deadline, or else after `Patience.seconds`."""

    def __init__(self, patience: Patience, timeout: float | None) -> None:
        self._patience = patience
        self._began = time.monotonic()
        self._deadline = None if timeout is None else self._began + timeout
        self._first_failure: float | None = None  # since the last progress
        self._delay = _FIRST_DELAY
        self._num_fresh_starts = 0
        self._has_begun = False  # whether a stream has delivered a message

    def begin(self) -> float | None:
        """Returns the timeout for the next attempt."""
        self._began = time.monotonic()
        return None if self._deadline is None else self._deadline - self._began

    def note_progress(self) -> None:
        self._patience.has_reached = self._has_begun = True
        self._num_fresh_starts = 0
        self._start_afresh()

    def delay_after(self, error: Error) -> float:
        """The seconds to wait before the next attempt. Raises `error` if there is none."""
        now = time.monotonic()
        is_outage = _is_outage(error)
        if error.reason or (is_outage and not _NO_CONNECTION.search(str(error))):
            self._patience.has_reached = True
        if not (self._patience.has_reached and (is_outage or error.retry_after)):
            raise error
        if is_outage and error.reason != "NO_WORKERS" and now - self._began > _SERVED_SECONDS:
            self._num_fresh_starts += 1
            if self._num_fresh_starts > _MAX_FRESH_STARTS:
                raise error
            self._start_afresh()
        if self._has_begun and error.reason == "RATE_LIMITED":  # a limit never cuts a stream short
            self._first_failure = now + (error.retry_after or 0)
        if not self._first_failure:
            self._first_failure = now
            log.info("%s; trying again", error)
        # Callers that failed together must not all come back together.
        delay = (error.retry_after or 0) + self._delay * random.uniform(0.5, 1)
        self._delay = min(2 * self._delay, _LONGEST_DELAY)
        if now + delay >= (self._deadline or self._first_failure + self._patience.seconds):
            raise error
        return delay

    def _start_afresh(self) -> None:
        self._first_failure, self._delay = None, _FIRST_DELAY


def _is_outage(error: Error) -> bool:
    """Whether the server is unreachable. A handler's own exception does not count."""
    if error.code in ("UNKNOWN", "INTERNAL") and not error.reason:
        return "Unexpected <class" not in str(error)
    return error.code in ("UNAVAILABLE", "CANCELLED")
