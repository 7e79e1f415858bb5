"""A network link on loopback that can be slow, or go silent as a cut cable does."""

import math
import select
import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, target, bytes_per_second=math.inf):
        self._rate = bytes_per_second
        self._port = int(target.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._cut, self._closed = threading.Event(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self._carry, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._cut.set()
        self._closed.set()
        self._listener.close()

    def cut(self):
        self._cut.set()

    def _carry(self):
        near, _ = self._listener.accept()
        with near, socket.create_connection(("127.0.0.1", self._port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with suppress(ConnectionError):
                while not self._cut.is_set():
                    for end in select.select([near, far], [], [], 0.1)[0]:
                        if not (data := end.recv(4096)):
                            return
                        self._cut.wait(len(data) / self._rate)
                        (far if end is near else near).sendall(data)
            self._closed.wait()
