"""The scheduler's ZeroMQ socket, which all workers connect to."""

import asyncio
import hmac
import socket
from collections.abc import Callable, Iterator
from operator import itemgetter

import structlog
import zmq
import zmq.asyncio
from google.protobuf.message import DecodeError
from zmq.auth.asyncio import AsyncioAuthenticator
from zmq.utils.monitor import parse_monitor_message

from octavo_common import logs, sockets
from octavo_common.errors import FatalError
from octavo_common.protos.worker_pb2 import ToScheduler, ToWorker

log = structlog.get_logger()

_MAX_MESSAGE_BYTES = 64 << 20
_MAX_MESSAGES_IN_TURN = 1024  # so that a flood cannot keep the event loop from its other work
_FAILED_HANDSHAKES = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_HANDSHAKE_LOG_SECONDS = 600  # such a worker tries again every second


class _AllowOneKey:
    """Tells ZeroMQ's authenticator to accept only the workers' public key."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def callback(self, _domain: str, key: bytes) -> bool:
        return hmac.compare_digest(key, self._key)


class Router:
    """Exchanges protobuf messages with peers. A peer is one connection of one worker.

    It reads every waiting message in one turn of the event loop, so that the engine can apply all
    results and then plan once. pyzmq's asyncio socket would take a turn for each.
    """

    def __init__(self, address: str, link: sockets.LinkConfig) -> None:
        context = zmq.asyncio.Context.instance()
        self._socket: zmq.SyncSocket = zmq.Socket(context, zmq.ROUTER)
        sockets.configure(self._socket, ipv6="[" in address)
        self._authenticator: AsyncioAuthenticator | None = None
        if keys := sockets.keys_for(address, link):
            self._socket.curve_server = True
            self._socket.curve_secretkey = keys.scheduler.secret
            self._authenticator = AsyncioAuthenticator(context)
            self._authenticator.configure_curve_callback("*", _AllowOneKey(keys.worker.public))
            self._authenticator.start()
        monitor = context.socket(zmq.PAIR)
        monitor.rcvhwm = 0  # or a burst of failures would block ZeroMQ's thread
        self._socket.monitor("inproc://handshakes", _FAILED_HANDSHAKES)
        monitor.connect("inproc://handshakes")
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
        self._loop = asyncio.get_running_loop()
        self._scheduled_read: asyncio.Handle | None = None
        self._monitoring = self._loop.create_task(_log_failed_handshakes(monitor))

    def start(self, receive: Callable[[bytes, ToScheduler], None]) -> None:
        """From now on, calls `receive` with each message and its peer."""
        self._receive = receive
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._read_soon()

    def send(self, peer: bytes, message: ToWorker) -> bool:
        """Never blocks. Returns False if the peer is gone."""
        self._read_soon()  # a send may swallow the signal that a message has arrived
        try:
            self._socket.send(peer, sockets.DONTWAIT_MORE)
            sockets.send(self._socket, message.SerializeToString())
        except zmq.ZMQError:
            return False
        return True

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        if self._scheduled_read:
            self._scheduled_read.cancel()
        self._monitoring.cancel()
        self._socket.disable_monitor()
        self._socket.close()
        if self._authenticator:
            self._authenticator.stop()

    def _read_soon(self) -> None:
        if not self._scheduled_read:
            self._scheduled_read = self._loop.call_soon(self._read)

    def _read(self) -> None:
        if self._scheduled_read:
            self._scheduled_read.cancel()
            self._scheduled_read = None
        # The sort is stable. Applying one worker's results together saves cache misses.
        for peer, data in sorted(self._waiting_messages(), key=itemgetter(0)):
            try:
                message = ToScheduler.FromString(data)
            except DecodeError:
                log.warning("dropped a message that is not of the worker protocol")
            else:
                self._receive(peer, message)

    def _waiting_messages(self) -> Iterator[tuple[bytes, bytes]]:
        for _ in range(_MAX_MESSAGES_IN_TURN):
            try:
                peer = self._socket.recv(sockets.DONTWAIT)
            except zmq.Again:
                return
            yield peer, sockets.receive(self._socket)
        self._read_soon()


async def _log_failed_handshakes(monitor: zmq.asyncio.Socket) -> None:
    throttle = logs.Throttle(_HANDSHAKE_LOG_SECONDS)
    with monitor:
        while True:
            event = parse_monitor_message(await monitor.recv_multipart())
            is_one_sided = event["value"] == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH
            throttle.warning(
                "a worker's handshake failed",
                "only one of the two ends has a link secret: is the worker of this release?"
                if is_one_sided
                else "its link secret is not the scheduler's, or it is no worker",
            )


def _is_live_ipc(address: str) -> bool:
    """Whether another process listens at this ipc:// address."""
    if not address.startswith("ipc://"):
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(address.removeprefix("ipc://"))
        except OSError:
            return False
    return True
