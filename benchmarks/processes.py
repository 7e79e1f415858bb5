"""Octavo's commands as child processes on loopback, from this checkout or from another commit."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil


class Process:
    """A running command, and its log."""

    def __init__(self, popen: psutil.Popen, log: Path) -> None:
        self.popen = popen
        self._log = log

    def events(self, name: str, count: int = 1) -> list[dict]:
        """Waits until the log has `count` events of that name, and returns them."""
        while True:
            lines = self._log.read_text().split("\n")[:-1]
            found = [json.loads(line) for line in lines if f'"event": "{name}"' in line]
            if len(found) >= count:
                return found
            assert self.popen.poll() is None, self._log.read_text()
            time.sleep(0.02)

    def cpu_seconds(self) -> float:
        """Those of this process alone, without its children."""
        return sum(self.popen.cpu_times()[:2])


@contextmanager
def octavo(*arguments: object, python: Path | None = None, **options: object) -> Iterator[Process]:
    """Runs `octavo scheduler` or `octavo serve` on free ports."""
    options = {"grpc_port": 0, "http_port": 0, "shutdown_timeout": 0} | options
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    # -P keeps the working directory's Octavo from shadowing another commit's.
    command = [python or sys.executable, "-P", "-m", "octavo", *map(str, arguments), *flags]
    with tempfile.NamedTemporaryFile("a") as log:
        popen = psutil.Popen(command, stdin=subprocess.DEVNULL, stderr=log)
        try:
            yield Process(popen, Path(log.name))
        finally:
            popen.terminate()
            popen.wait(60)
