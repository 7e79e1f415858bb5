"""Runs one of Octavo's modules as a child process, with some arguments and a pipe to its parent."""

import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from octavo_common.pipes import Pipe


class Child(subprocess.Popen[bytes]):
    """`python -m *command`, which must call `connect` to get `arguments` and its end of `pipe`.

    The child has its own process group, so Ctrl-C reaches only the parent. `options` go to `Popen`.
    """

    def __init__(
        self,
        command: Sequence[str],
        *arguments: object,
        pass_fds: Sequence[int] = (),
        **options: Any,
    ) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            data = pickle.dumps((theirs.fileno(), arguments))
            super().__init__(
                # -P: a folder named like one of our dependencies must not shadow it.
                [sys.executable, "-P", "-m", *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *pass_fds],
                process_group=None if options.get("start_new_session") else 0,
                **options,
            )
        # A KeyboardInterrupt can leave Popen's lock held. A plain lock would then block `wait`.
        self._waitpid_lock = threading.RLock()
        self.pipe = Pipe(ours)
        # In a thread, since a large write blocks until the child has started.
        threading.Thread(target=self._write_arguments, args=(data,), daemon=True).start()

    def end(self) -> int:
        """Kills the process if it still runs, and returns its exit status. `pipe` stays open."""
        self.kill()
        return self.wait()

    def _write_arguments(self, data: bytes) -> None:
        assert self.stdin
        with suppress(BrokenPipeError), self.stdin:
            self.stdin.write(data)


def connect() -> tuple[Pipe, tuple[Any, ...]]:
    """In a child: its end of the pipe, and its arguments."""
    descriptor, arguments = pickle.load(sys.stdin.buffer)
    end = socket.socket(fileno=descriptor)
    end.set_inheritable(False)
    return Pipe(end), arguments


@dataclass
class Backoff:
    """The seconds to wait before restarting a child. They double while it keeps crashing."""

    first: float
    longest: float
    stable: float  # a child that ran this long starts again at `first`
    _last: float = 0

    def next_delay(self, seconds_run: float) -> float:
        doubled = 0 if seconds_run > self.stable else 2 * self._last
        self._last = min(max(self.first, doubled), self.longest)
        return self._last
