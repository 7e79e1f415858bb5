"""A network link on loopback that can go silent, as a cut cable does: nothing is closed."""

import select
import socket
import threading


class Relay:
    def __init__(self, target):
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
            while not self._cut.is_set():
                for end in select.select([near, far], [], [], 0.1)[0]:
                    (far if end is near else near).sendall(end.recv(1 << 16))
            self._closed.wait()
