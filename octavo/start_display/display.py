"""Draws start-up on stderr, from the records that the server's processes send through a pipe."""

import json
import os
import select
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from importlib import metadata
from typing import Any

from octavo.start_display.story import Story
from octavo_common import logs, progress

_REDRAW_SECONDS = 0.1
_LAST_RECORD = "the start is over"


class Display:
    """Only the last line changes, and the cursor never moves up, so no warning is overwritten."""

    def __init__(self, heading: str, endings: Mapping[str, str]) -> None:
        """`endings` maps an event to the format of the last line, which the event's fields fill."""
        self._endings = endings
        self._story = Story(is_ascii=not sys.getfilesystemencoding().startswith("utf"))
        self._can_redraw = logs.can_redraw()
        self._status = ""
        self._listening: Mapping[str, Any] = {}  # the scheduler's event, with its addresses
        self._reading, self._writing = os.pipe()
        self.pipe = f"/proc/{os.getpid()}/fd/{self._writing}"
        self._draw([f"Octavo {metadata.version('octavo')}: {heading}"], "")
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def end(self, event: str = _LAST_RECORD) -> None:
        """Waits until every record sent so far has been drawn, followed by `event`'s ending."""
        if self._reader.is_alive():
            with suppress(BrokenPipeError):
                os.write(self._writing, f"{json.dumps({'event': event})}\n".encode())
            self._reader.join()

    def close(self) -> None:
        """Call this after the server has stopped, since another file may take the pipe's path."""
        self.end()
        os.close(self._writing)

    def _read(self) -> None:
        try:
            for records in self._batches():
                lines: list[str] = []
                for record in records:
                    if (event := record.get("event")) in (_LAST_RECORD, *self._endings):
                        lines += self._story.ended_bars(_width())
                        if event in self._endings:
                            lines.append(
                                self._endings[event].format_map({**record, **self._listening})
                            )
                        self._draw(lines, "")
                        return
                    if event == "listening":
                        self._listening = record
                    lines += self._story.hear(record, _width())
                is_live = self._can_redraw and _is_in_foreground()
                self._draw(lines, self._story.status(_width()) if is_live else "")
        finally:
            os.close(self._reading)  # so every process goes back to its log

    def _batches(self) -> Iterator[list[dict[str, Any]]]:
        """Yields the records that have arrived. A batch may be empty, so that the clock moves."""
        poller = select.poll()
        poller.register(self._reading, select.POLLIN)
        unread = b""
        while True:
            if poller.poll(1000 * _REDRAW_SECONDS):
                unread += os.read(self._reading, 1 << 16)
            *whole, unread = unread.split(b"\n")
            yield list(map(json.loads, whole))

    def _draw(self, lines: Iterable[str], status: str) -> None:
        """The cursor rests at the status's start, so that any other line replaces the status."""
        text = "".join(f"{line}\n" for line in lines)
        if text or status != self._status:
            erase = logs.ERASE_LINE if self._status else ""
            self._status = status
            with suppress(OSError):  # the terminal has closed
                sys.stderr.write(erase + text + (f"{status}\r" if status else ""))
                sys.stderr.flush()


@contextmanager
def for_children(log_level: str, heading: str, **endings: str) -> Iterator[Display | None]:
    """Yields a display if stderr is a terminal, except at the levels debug and error."""
    if log_level.lower() in ("info", "warning") and sys.stderr and sys.stderr.isatty():
        with closing(Display(heading, endings)) as display:
            yield display
    else:
        yield None


@contextmanager
def for_this_process(process: str, log_level: str, heading: str, **endings: str) -> Iterator[None]:
    """Sets up the log of a server command, with a display for the process and its descendants."""
    logs.configure(process, log_level)
    with for_children(log_level, heading, **endings) as display:
        if display:
            os.environ[progress.PIPE_VARIABLE] = display.pipe
            logs.configure(process, log_level)
        try:
            yield
        finally:
            os.environ.pop(progress.PIPE_VARIABLE, None)


def _width() -> int:
    """One less than the terminal's, since a full line may wrap."""
    with suppress(OSError):
        return (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
    return 79


def _is_in_foreground() -> bool:
    """A background job must not draw over the line that the user is typing."""
    with suppress(OSError):  # it is not this process's controlling terminal
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    return True
