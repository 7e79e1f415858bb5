"""Both ends of the launcher's tie to a child process."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import structlog

log = structlog.get_logger()

_FIRST_DELAY, _LONGEST_DELAY = 0.5, 30.0  # seconds before a restart
_STABLE_SECONDS = 60  # a child that ran this long starts over at the first delay


def exit_with_launcher() -> None:
    """For a child. The system closes its stdin when the launcher dies, even by SIGKILL."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def report_to_launcher(status: Any) -> None:
    print(json.dumps(asdict(status)), flush=True)


class Child:
    _started: float

    def __init__(self, arguments: list[str], environment: Mapping[str, str]) -> None:
        self._arguments, self._environment = arguments, environment
        self._delay = _FIRST_DELAY
        self._restart_at: float | None = None
        self.process = self._start()

    def restart_if_crashed(self) -> None:
        """Call it again and again. One that exited with 0 was drained, and stays down."""
        if not (status := self.process.poll()):
            return
        now = time.monotonic()
        if self._restart_at is None:
            if now - self._started > _STABLE_SECONDS:
                self._delay = _FIRST_DELAY
            log.warning("worker exited", status=status, restart_in_seconds=self._delay)
            self._restart_at = now + self._delay
            self._delay = min(2 * self._delay, _LONGEST_DELAY)
        elif now >= self._restart_at:
            self.kill()
            self.process, self._restart_at = self._start(), None

    def is_stopped(self) -> bool:
        with suppress(ChildProcessError):
            flags = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
            return os.waitid(os.P_PID, self.process.pid, flags) is not None
        return False

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        if self.process.stdin:
            self.process.stdin.close()

    def _start(self) -> subprocess.Popen[str]:
        self._started = time.monotonic()
        return subprocess.Popen(
            # -P: a folder named like one of our dependencies must not shadow it.
            [sys.executable, "-P", "-m", "octavo", *self._arguments, "--supervised"],
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if self._arguments[0] == "scheduler" else None,
            text=True,
            start_new_session=True,  # Ctrl-C reaches only the launcher, which stops the rest
        )
