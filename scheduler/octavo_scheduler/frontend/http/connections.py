"""Accepts HTTP connections, so that no number of them, silent or busy, holds up the others."""

import asyncio
import resource
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from octavo_scheduler.frontend.pacer import Pacer, Work
from octavo_scheduler.frontend.validation.checks import MAX_SILENT_SECONDS

_ACCEPTS_IN_TURN = 256
_SPARE_FILES = 64  # kept for the gRPC port and for the process itself
_RETRY_SECONDS = 0.1
_PROBES = (b"GET /health", b"GET /ready", b"GET /metrics", b"HEAD /health", b"HEAD /ready")
_READ_BUFFER = memoryview(bytearray(8 << 10))  # each read is copied out at once


class Acceptor:
    """Holds each new connection until it sends something, and then passes it to `serve`.

    `serve` also gets a peek at the connection's first bytes.

    A probe goes first, and other connections wait for the pacer. A silent connection is closed
    after a while, or sooner if the process runs short of files.
    """

    def __init__(
        self,
        listener: socket.socket,
        serve: Callable[[socket.socket, bytes], Coroutine[Any, Any, None]],
        pacer: Pacer,
    ) -> None:
        self._listener = listener
        self._serve = serve
        self._pacer = pacer
        self._loop = asyncio.get_running_loop()
        self._max_fd = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES
        self._silent: dict[socket.socket, float] = {}  # when each was accepted, oldest first
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly
        self._is_closed = False
        listener.setblocking(False)
        self._resume_accepting()
        self._close_expired()

    def close(self) -> None:
        self._is_closed = True
        self._loop.remove_reader(self._listener)
        self._listener.close()

    def _resume_accepting(self) -> None:
        if not self._is_closed:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_IN_TURN):
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # out of files or memory; the connections wait in the system's backlog
                if self._silent:
                    for _ in range(_SPARE_FILES):  # several, since gRPC's thread takes them too
                        self._close_oldest_silent()
                    continue
                self._loop.remove_reader(self._listener)
                self._loop.call_later(_RETRY_SECONDS, self._resume_accepting)
                return
            if connection.fileno() > self._max_fd:  # the system gives out the lowest free number
                self._close_oldest_silent()
            connection.setblocking(False)
            if not self._pass_on(connection):
                self._silent[connection] = time.monotonic()
                self._loop.add_reader(connection.fileno(), self._pass_on, connection)

    def _pass_on(self, connection: socket.socket) -> bool:
        """Returns False if the connection is still silent."""
        try:
            start = connection.recv(16, socket.MSG_PEEK)
        except BlockingIOError:
            return False
        except OSError:
            start = b""
        if self._silent.pop(connection, None):
            self._loop.remove_reader(connection.fileno())
        if start:
            task = self._loop.create_task(self._serve_in_turn(connection, start))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        else:
            connection.close()
        return True

    async def _serve_in_turn(self, connection: socket.socket, start: bytes) -> None:
        if not start.startswith(_PROBES):
            await self._pacer.wait(Work.START_OR_END)
        with suppress(OSError):  # such as a failed TLS handshake
            await self._serve(connection, start)

    def _close_oldest_silent(self) -> None:
        if self._silent:
            connection = next(iter(self._silent))
            if not self._pass_on(connection):
                del self._silent[connection]
                self._loop.remove_reader(connection.fileno())
                connection.close()

    def _close_expired(self) -> None:
        expired = time.monotonic() - MAX_SILENT_SECONDS
        while self._silent and next(iter(self._silent.values())) < expired:
            self._close_oldest_silent()
        self._loop.call_later(1, self._close_expired)


class HttpProtocol(H11Protocol):
    """uvicorn's HTTP/1.1, with time limits on a silent request."""

    _timer: asyncio.TimerHandle | None = None
    on_malformed: Callable[[], object]

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._time_request()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_request()

    def send_400_response(self, msg: str) -> None:
        self.on_malformed()
        super().send_400_response(msg)

    def _time_request(self) -> None:
        """The headers have one time limit in all, and a body has one for each piece."""
        is_awaiting_body = self.cycle is not None and self.cycle.more_body
        is_awaiting_headers = self.cycle is None or self.cycle.response_complete
        if self._timer and (is_awaiting_body or not is_awaiting_headers):
            self._timer.cancel()
            self._timer = None
        if (is_awaiting_headers or is_awaiting_body) and not self._timer:
            self._timer = self.loop.call_later(MAX_SILENT_SECONDS, self.transport.close)


class SmallReads(asyncio.BufferedProtocol):
    """Gives an `HttpProtocol` at most one small read in each turn of the event loop.

    A body in tiny chunks costs microseconds for each byte, so a usual read could take a second.
    This is a separate class because uvloop ignores `get_buffer` in a subclass of `Protocol`.
    """

    def __init__(self, http: HttpProtocol) -> None:
        self._http = http

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        http = self._http
        http.data_received(bytes(_READ_BUFFER[:nbytes]))
        if nbytes == len(_READ_BUFFER) and not (
            http.flow.read_paused or http.transport.is_closing()
        ):
            http.flow.pause_reading()  # or uvloop would read again at once
            http.loop.call_soon(self._resume_reading)

    def _resume_reading(self) -> None:
        if not self._http.transport.is_closing():
            self._http.flow.resume_reading()

    def connection_made(self, transport: Any) -> None:
        self._http.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._http.connection_lost(error)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()
