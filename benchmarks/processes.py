"""Octavo's commands as child processes on loopback, from this checkout or from another commit."""

import json
import os
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_EVENT_SECONDS = 1800  # the longest wait for one; a large model's download may come first


class Process:
    """A running command, and its log."""

    def __init__(self, popen: psutil.Popen) -> None:
        self.popen = popen
        self._log = bytearray()
        self._reads_log = True
        threading.Thread(target=self._read_log, daemon=True).start()

    def events(self, name: str, count: int = 1) -> list[dict]:
        """Waits until the log has `count` events of that name, and returns them."""
        deadline = time.monotonic() + _EVENT_SECONDS
        while True:
            lines = self._log.decode(errors="replace").split("\n")[:-1]
            found = [json.loads(line) for line in lines if f'"event": "{name}"' in line]
            if len(found) >= count:
                return found
            assert self.popen.poll() is None and time.monotonic() < deadline, "\n".join(lines)
            time.sleep(0.02)

    def cpu_seconds(self) -> float:
        """Those of this process alone, without its children."""
        return sum(self.popen.cpu_times()[:2])

    def stop_reading_log(self) -> None:
        self._reads_log = False

    def _read_log(self) -> None:
        while self._reads_log and (data := self.popen.stderr.read1()):
            self._log += data


@contextmanager
def octavo(
    *arguments: object,
    python: Path | None = None,
    max_files: int = 0,
    speculation: str = "off",
    **options: object,
) -> Iterator[Process]:
    """Runs a server command on free ports. `options` are its flags.

    Speculation is off unless it is asked for, since random prompts would flatter it.
    """
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    defaults = {"OCTAVO_GRPC_PORT": "0", "OCTAVO_HTTP_PORT": "0", "OCTAVO_SHUTDOWN_TIMEOUT": "0"}
    defaults["OCTAVO_SPECULATION"] = speculation  # not as a flag, which older commits lack
    # -P keeps the working directory's Octavo from shadowing another commit's.
    command = [python or sys.executable, "-P", "-m", "octavo", *map(str, arguments), *flags]
    popen = psutil.Popen(command, stderr=subprocess.PIPE, env=os.environ | defaults)
    if max_files:
        popen.rlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    try:
        yield Process(popen)
    finally:
        popen.terminate()
        try:
            popen.wait(10)
        except psutil.TimeoutExpired:
            popen.kill()
