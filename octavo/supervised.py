"""A scheduler or a worker under the launcher: it reports back, and exits with the launcher."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import structlog

from octavo import private_folder
from octavo_common import children
from octavo_common.errors import FatalError


def _warn(event: str, **details: object) -> None:
    """Logs to stderr, even in a script that has not set up logging and owns stdout."""
    structlog.wrap_logger(structlog.WriteLogger(sys.stderr)).warning(event, **details)


@contextmanager
def tied_to_launcher() -> Iterator[Callable[[Any], None]]:
    """In the child. Yields a function that reports a dataclass. A FatalError is reported too."""
    pipe, (folder,) = children.connect()

    def leave() -> None:
        private_folder.remove(Path(folder))
        os._exit(1)

    pipe.when_closed(leave)
    try:
        yield lambda status: pipe.send(asdict(status))
    except FatalError as error:
        pipe.send({"failure": str(error)})
        sys.exit(1)


class Supervised:
    """In the launcher: an `octavo` command that it runs, and can restart."""

    def __init__(self, arguments: list[str], environment: Mapping[str, str], folder: str) -> None:
        """`folder` is the launcher's private folder. The child removes it if the launcher dies."""
        self._folder = folder
        self._arguments = arguments
        self._environment = environment
        self._backoff = children.Backoff(first=0.5, longest=30, stable=60)
        self._restart_at: float | None = None
        self._start()

    def failure(self) -> str | None:
        """Why the process exited, or None if it still runs."""
        if (status := self.process.poll()) is None:
            return None
        self._reader.join(1)
        return str(
            self.report.get("failure", f"the {self._arguments[0]} exited with status {status}")
        )

    def restart_if_crashed(self) -> None:
        """Restarts after a delay. A worker that exited with 0 was drained, and stays down."""
        if not (status := self.process.poll()):
            return
        now = time.monotonic()
        if self._restart_at is None:
            delay = self._backoff.next_delay(now - self._started)
            _warn("worker exited", status=status, reason=self.failure(), restart_in_seconds=delay)
            self._restart_at = now + delay
        elif now >= self._restart_at:
            try:
                self._start()
            except OSError as error:  # this counts as another crash
                _warn("cannot start a worker", reason=str(error))

    def is_stopped(self) -> bool:
        """Whether a signal such as SIGSTOP has suspended the process."""
        with suppress(ChildProcessError):
            flags = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
            return os.waitid(os.P_PID, self.process.pid, flags) is not None
        return False

    def _start(self) -> None:
        self._started = time.monotonic()
        self._restart_at = None
        self.report: dict[str, Any] = {}  # all of the process's reports, merged
        command = ["octavo", *self._arguments, "--supervised"]
        self.process = children.Child(
            command, self._folder, env=self._environment, start_new_session=True
        )
        self._reader = threading.Thread(target=self._read_reports, daemon=True)
        self._reader.start()

    def _read_reports(self) -> None:
        pipe = self.process.pipe
        with pipe.socket, suppress(EOFError):
            while True:
                self.report = self.report | pipe.receive()
