"""Starts the processes that grammars run in."""

import asyncio
import errno
import socket
import subprocess
from typing import NamedTuple

import structlog

from octavo_common import children
from octavo_scheduler.engine.watchdog import freezes
from octavo_scheduler.grammar.messages import PID, TokenizerSpec

log = structlog.get_logger()


class Child(NamedTuple):
    """A new process for a grammar. It exits when the socket is closed."""

    end: socket.socket
    pid: int


class ForkServer:
    """A child that has loaded the tokenizer, and so can fork a grammar's process in a millisecond.

    It is started for the first grammar, and again if it has died or frozen.
    """

    def __init__(self, tokenizer: TokenizerSpec) -> None:
        self._tokenizer = tokenizer
        self._process: children.Child | None = None
        self._turn = asyncio.Lock()  # the server's socket holds only so many requests

    async def fork(self) -> Child:
        """May raise OSError."""
        async with self._turn:
            for _ in range(2):
                ours, theirs = socket.socketpair()
                try:
                    if pid := await self._ask(ours, theirs):
                        return Child(ours.dup(), pid)
                finally:
                    ours.close()
                    theirs.close()
                self.close()
        raise OSError(errno.EAGAIN, "the fork server keeps failing")

    def close(self) -> None:
        if self._process:
            self._process.pipe.socket.close()
            self._process.end()
            self._process = None

    async def _ask(self, ours: socket.socket, theirs: socket.socket) -> int | None:
        """The id of the new process that holds `theirs`, or None if the server has failed."""
        process = self._process or self._start()
        try:
            socket.send_fds(process.pipe.socket, [b"."], [theirs.fileno()])
        except OSError:
            return None
        theirs.close()
        ours.setblocking(False)
        reply = asyncio.ensure_future(asyncio.get_running_loop().sock_recv(ours, PID.size))
        if await freezes(process.pid, reply, lambda: reply):
            log.warning("fork server frozen", pid=process.pid)
            return None
        return PID.unpack(reply.result())[0] if reply.result() else None

    def _start(self) -> children.Child:
        # No stderr, because llguidance prints callers' grammars as it aborts.
        self._process = children.Child(
            ["octavo_scheduler.grammar"], self._tokenizer, stderr=subprocess.DEVNULL
        )
        self._process.pipe.socket.setblocking(False)
        return self._process
