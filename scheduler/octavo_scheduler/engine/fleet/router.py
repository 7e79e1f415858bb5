"""The scheduler's ZeroMQ socket. A peer is one connection, so a worker that rejoins is new."""

import asyncio
import hmac
import socket

import structlog
import zmq
import zmq.asyncio
from google.protobuf.message import DecodeError
from zmq.auth.asyncio import AsyncioAuthenticator

from octavo_common import sockets
from octavo_common.errors import FatalError
from octavo_common.protos.worker_pb2 import ToScheduler, ToWorker

log = structlog.get_logger()

_MAX_MESSAGE_BYTES = 64 << 20


class _OnlyKey:
    def __init__(self, key: bytes) -> None:
        self._key = key

    def callback(self, _domain: str, key: bytes) -> bool:
        return hmac.compare_digest(key, self._key)


class Router:
    def __init__(self, address: str, link: sockets.LinkConfig) -> None:
        self._socket = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
        sockets.configure(self._socket, address)
        self._authenticator: AsyncioAuthenticator | None = None
        if keys := sockets.keys_for(address, link):
            self._socket.curve_server, self._socket.curve_secretkey = True, keys.scheduler.secret
            self._authenticator = AsyncioAuthenticator(zmq.asyncio.Context.instance())
            self._authenticator.configure_curve_callback("*", _OnlyKey(keys.worker.public))
            self._authenticator.start()
        self._socket.router_mandatory = True  # sending to a lost peer fails, and is not ignored
        self._socket.maxmsgsize = _MAX_MESSAGE_BYTES
        try:
            if _is_live_ipc(address):  # ZeroMQ would take the path from its owner
                raise zmq.ZMQError(zmq.EADDRINUSE)
            self._socket.bind(address)
        except zmq.ZMQError as error:
            raise FatalError(
                f"cannot listen for workers on {address} (--worker-bind): {error.strerror}"
            ) from error
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    async def receive(self) -> tuple[bytes, ToScheduler]:
        while True:
            peer, *frames = await self._socket.recv_multipart()
            try:
                (frame,) = frames
                return peer, ToScheduler.FromString(frame)
            except (ValueError, DecodeError):
                log.warning("dropped a message that is not of the worker protocol")

    def send(self, peer: bytes, message: ToWorker) -> bool:
        """False if the peer is gone."""
        sent = self._socket.send_multipart([peer, message.SerializeToString()], zmq.DONTWAIT)
        return asyncio.ensure_future(sent).exception() is None  # with DONTWAIT it is done already

    def close(self) -> None:
        self._socket.close()
        if self._authenticator:
            self._authenticator.stop()


def _is_live_ipc(address: str) -> bool:
    if not address.startswith("ipc://"):
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(address.removeprefix("ipc://"))
        except OSError:
            return False
    return True
