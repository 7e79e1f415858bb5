"""Carries messages between the scheduler and one of its own processes, over a socket pair.

Only the two processes hold the pair, and they run the same code. So messages are pickled, and need
no address, secret or protocol version. When either process dies, the other sees the socket close.
"""

import asyncio
import pickle
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar, cast

_LENGTH = struct.Struct("<Q")

Sent = TypeVar("Sent")
Received = TypeVar("Received")


class Channel(asyncio.Protocol, Generic[Sent, Received]):
    """One end of the pair. It calls `receive` with each message, in the order sent."""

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
            self._transport.write(_framed(message))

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
        while len(self._unparsed) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._unparsed)[0]
            if len(self._unparsed) < end:
                return
            message = pickle.loads(memoryview(self._unparsed)[_LENGTH.size : end])
            del self._unparsed[:end]
            self.receive(message)

    def connection_lost(self, error: Exception | None) -> None:
        """asyncio stops reading at a failed send, though the other end's last words may wait."""
        if isinstance(error, ConnectionError):
            with suppress(OSError):
                while self._is_reading and (data := self._end.recv(1 << 16)):
                    self.data_received(data)
        self.closed.set()


class BlockingChannel:
    """The other end, for a process with no event loop. It raises once the socket has closed."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self._reader = end.makefile("rb")

    def send(self, message: object) -> None:
        self._end.sendall(_framed(message))

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._reader.read(_LENGTH.size))
        return pickle.loads(self._reader.read(length))


def _framed(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data
