"""An end of a pipe (`octavo_common.pipes`) for a process that has an event loop."""

import asyncio
import pickle
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar, cast

from octavo_common.pipes import LENGTH, framed

Sent = TypeVar("Sent")
Received = TypeVar("Received")


class Channel(asyncio.Protocol, Generic[Sent, Received]):
    """Calls `receive` with each message, in the order sent."""

    def __init__(self, receive: Callable[[Received], None]) -> None:
        self.receive = receive
        self.closed = asyncio.Event()
        self._unparsed = bytearray()
        self._is_reading = True

    async def open(self, end: socket.socket) -> None:
        self._end = end
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)

    def send(self, message: Sent) -> None:
        """Never blocks: what the other end has not read waits here. Does nothing once closed."""
        if not self._transport.is_closing():
            self._transport.write(framed(message))

    @property
    def num_unsent_bytes(self) -> int:
        return self._transport.get_write_buffer_size()

    def close(self) -> None:
        """Closes the socket once all has been sent. Nothing more is received."""
        self._is_reading = False
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._unparsed += data
        while len(self._unparsed) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self._unparsed)[0]
            if len(self._unparsed) < end:
                return
            message = pickle.loads(memoryview(self._unparsed)[LENGTH.size : end])
            del self._unparsed[:end]
            self.receive(message)

    def connection_lost(self, error: Exception | None) -> None:
        """Reads any last messages, since the event loop stops reading after a failed send."""
        if isinstance(error, ConnectionError):
            with suppress(OSError):
                while self._is_reading and (data := self._end.recv(1 << 16)):
                    self.data_received(data)
        self.closed.set()
