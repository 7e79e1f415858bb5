"""Logs go to stderr: readable on a terminal, JSON lines elsewhere. Logging never blocks."""

import atexit
import io
import os
import select
import sys
import threading
import time
from collections import Counter, deque
from functools import partial

import structlog
from structlog.typing import EventDict, Processor

from octavo_common import progress

ERASE_LINE = "\x1b[K"  # from the cursor on
_MAX_QUEUED_BYTES = 1 << 20
_DRAIN_SECONDS = 1
_GATHER_SECONDS = 0.02  # after a write, so that a busy log does not wake its thread for each line


class _LossyStderr(io.TextIOBase):
    """Stands in for `sys.stderr`, and writes from a thread of its own.

    A pipe that is full or closed must not stop the service, so lines are then dropped and counted.
    """

    encoding = "utf-8"

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.line_end = "\n"
        self._changed = threading.Condition()
        self._queue: deque[bytes] = deque()
        self._num_queued_bytes = 0
        self._num_dropped = 0  # lines
        threading.Thread(target=self._write_forever, name="log", daemon=True).start()

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return os.isatty(self._fd)

    def write(self, text: str) -> int:
        data = text.replace("\n", self.line_end).encode(errors="backslashreplace")
        with self._changed:
            if self._num_queued_bytes > _MAX_QUEUED_BYTES:
                self._num_dropped += data.count(b"\n")
            else:
                self._queue.append(data)
                self._num_queued_bytes += len(data)
                self._changed.notify_all()
        return len(text)

    def drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._num_queued_bytes, _DRAIN_SECONDS)

    def take_dropped_count(self) -> int:
        with self._changed:
            count = self._num_dropped
            self._num_dropped = 0
        return count

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                data = self._queue.popleft()
                # Up to this size, a write to a pipe is never mixed with another process's.
                while self._queue and len(data) + len(self._queue[0]) <= select.PIPE_BUF:
                    data += self._queue.popleft()
            unwritten = data
            try:
                while unwritten:
                    unwritten = unwritten[os.write(self._fd, unwritten) :]
            except OSError:
                pass
            with self._changed:
                self._num_dropped += unwritten.count(b"\n")
                self._num_queued_bytes -= len(data)
                self._changed.notify_all()
            if not self._queue:
                time.sleep(_GATHER_SECONDS)


class Throttle:
    """Logs a warning at most once in `seconds`, so that a peer cannot flood the log."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._next_due: dict[str, float] = {}
        self._suppressed = Counter[str]()

    def warning(self, event: str, reason: str, key: str = "", **details: object) -> None:
        """Each pair of reason and key is throttled separately, so there must be few pairs."""
        key += reason
        if (now := time.monotonic()) < self._next_due.get(key, now):
            self._suppressed[key] += 1
            return
        self._next_due[key] = now + self._seconds
        if count := self._suppressed.pop(key, 0):
            details["suppressed"] = count  # since the last such line
        structlog.get_logger().warning(event, reason=reason, **details)


def configure(process: str, level: str) -> None:
    """Sets up logging for a process. Libraries' own writes to `sys.stderr` cannot block either."""
    if not isinstance(sys.stderr, _LossyStderr):
        sys.stderr = _LossyStderr(os.dup(sys.stderr.fileno()))
        atexit.register(drain)
    diverters: list[Processor] = []
    if progress.is_wanted():  # only at the levels info and warning
        diverters = [partial(_to_the_display, level == "info")]
        level = "info"
        if can_redraw():  # a line may be written over the display's status
            sys.stderr.line_end = f"{ERASE_LINE}\n"
    renderers: list[Processor] = (
        [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
        if sys.stderr.isatty()
        else [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    )
    writer = structlog.WriteLogger(sys.stderr)  # type: ignore[arg-type]
    structlog.configure(
        processors=[
            *diverters,
            lambda _logger, _method, event: {"process": process, **event},
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: writer,
    )


def _to_the_display(logs_info: bool, _logger: object, method: str, event: EventDict) -> EventDict:
    """During a start on a terminal, the display takes the place of the log's info lines."""
    if method == "info":
        is_taken = event["event"] != "request ended" and progress.send(event)
        if is_taken or not logs_info:
            raise structlog.DropEvent
    return event


def can_redraw() -> bool:
    """Whether the terminal on stderr can erase a line."""
    return os.environ.get("TERM") != "dumb"


def drain() -> None:
    """Waits briefly for the queued lines to be written. Call it before `os._exit`."""
    if isinstance(sys.stderr, _LossyStderr):
        sys.stderr.drain()


def take_dropped_count() -> int:
    """How many lines this process has dropped since the last call."""
    return sys.stderr.take_dropped_count() if isinstance(sys.stderr, _LossyStderr) else 0
