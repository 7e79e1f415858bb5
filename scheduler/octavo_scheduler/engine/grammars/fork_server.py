"""Starts the processes that grammars run in."""

import pickle
import socket
import subprocess
import sys
import threading

from octavo_scheduler.grammar.messages import TokenizerSpec


class ForkServer:
    """A child that has loaded the tokenizer, and so can fork a grammar's process in a millisecond.

    It is started for the first grammar, and again if it has died.
    """

    def __init__(self, tokenizer: TokenizerSpec) -> None:
        self._tokenizer = tokenizer
        self._process: subprocess.Popen[bytes] | None = None

    def fork(self) -> socket.socket:
        """A socket to a new process, which exits when that is closed. May raise OSError."""
        if not self._process or self._process.poll() is not None:
            self._start()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._requests, [b"."], [theirs.fileno()])
        return ours

    def close(self) -> None:
        if self._process:
            self._requests.close()
            self._process.kill()
            self._process.wait()
            self._process = None

    def _start(self) -> None:
        self.close()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "octavo_scheduler.grammar", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # llguidance prints callers' grammars as it aborts
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        # In a thread, since writing megabytes to a pipe waits for the child to start.
        tokenizer = pickle.dumps(self._tokenizer)
        threading.Thread(target=self._process.communicate, args=(tokenizer,), daemon=True).start()
        ours.setblocking(False)
        self._requests = ours
