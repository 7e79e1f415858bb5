"""What both ends of the worker link agree on, below the messages."""

from typing import Any

import zmq

DEFAULT_WORKER_ADDRESS = "tcp://127.0.0.1:50052"


def configure(socket: zmq.Socket[Any]) -> None:
    """ZeroMQ's own thread answers these heartbeats, so a long step is not taken for a death."""
    socket.heartbeat_ivl = 500
    socket.heartbeat_timeout = 3000
    socket.linger = 0
