"""Pickled messages over a socket pair, between two of Octavo's own processes.

Only those two processes hold the pair, and they run the same code. So a message needs no address,
secret or protocol version. When either process dies, the other sees the socket close.
"""

import pickle
import select
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any

LENGTH = struct.Struct("<Q")  # of the pickle that follows


def framed(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


class Pipe:
    """One end of the pair, with blocking calls. An event loop may take over `socket` instead."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end

    def send(self, message: object) -> None:
        self.socket.sendall(framed(message))

    def receive(self) -> Any:
        """Raises EOFError once the other end has closed, or has called `stop_sending`."""
        (length,) = LENGTH.unpack(self._read(LENGTH.size))
        return pickle.loads(self._read(length))

    def stop_sending(self) -> None:
        """Ends the other side's messages without closing the pipe."""
        self.socket.shutdown(socket.SHUT_WR)

    def when_closed(self, callback: Callable[[], object]) -> None:
        """Calls back, in a new thread, when the other process exits or closes its end."""
        hangups = select.poll()
        hangups.register(self.socket, select.POLLHUP)

        def watch() -> None:
            hangups.poll()
            callback()

        threading.Thread(target=watch, daemon=True).start()

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:  # only a signal or the end cuts a read short
            try:
                data += (piece := self.socket.recv(size - len(data), socket.MSG_WAITALL))
            except ConnectionError:
                piece = b""
            if not piece:
                raise EOFError
        return data
