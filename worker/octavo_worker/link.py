"""The worker's end of one connection to the scheduler."""

import os
import socket
import time
from contextlib import suppress
from typing import assert_never

import structlog
import zmq
from google.protobuf.message import DecodeError

from octavo_common import addresses, sockets
from octavo_common.errors import FatalError
from octavo_common.protos.worker_pb2 import Fatal, Leave, ToScheduler, ToWorker

log = structlog.get_logger()

_REPORT_SECONDS = 2


class LinkLostError(Exception):
    """The scheduler has forgotten this worker, which may join again on a new link."""


class RetiredError(Exception):
    """The worker was drained, and is to exit."""


class RefusedError(FatalError):
    """The scheduler will not have this worker."""


class Link:
    """A ZeroMQ connection. Once a link is lost, the worker makes a new one and says Hello again."""

    def __init__(self, address: str, keys: sockets.LinkKeys | None) -> None:
        ipv6 = _needs_ipv6(address)
        context: zmq.SyncContext = zmq.Context.instance()
        self._socket = context.socket(zmq.DEALER)
        sockets.configure(self._socket, ipv6=ipv6)
        self._socket.rcvhwm = 0  # probes pile up during a download, and must not block heartbeats
        self._socket.rcvtimeo = 0  # only `poll` waits
        if keys:
            keys.secure_worker(self._socket)
        self._disconnects = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._leave_asked, self._ask_to_leave = os.pipe()
        self._poller = zmq.Poller()
        for source in (self._socket, self._disconnects, self._leave_asked):
            self._poller.register(source, zmq.POLLIN)
        self._has_received = False
        self.is_leaving = False
        try:
            self._socket.connect(address)  # ZeroMQ keeps trying until the scheduler is there
        except zmq.ZMQError as error:
            raise FatalError(f"{address} must look like tcp://HOST:PORT or ipc://PATH") from error

    def send(self, message: ToScheduler) -> None:
        try:
            sockets.send(self._socket, message.SerializeToString())
        except zmq.Again as error:
            raise self._lost() from error

    def report_fatal(self, reason: str) -> None:
        """Tells the scheduler why the worker is exiting, and waits briefly until it has heard."""
        deadline = time.monotonic() + _REPORT_SECONDS
        with suppress(LinkLostError, RefusedError, RetiredError):
            self.send(ToScheduler(fatal=Fatal(reason=reason)))
            while time.monotonic() < deadline:
                self.poll(timeout_ms=100)

    def ask_to_leave(self) -> None:
        """Has the next `poll` send Leave. A signal handler may call this, but not a socket."""
        self.is_leaving = True
        os.write(self._ask_to_leave, b"!")

    def receive(self) -> ToWorker:
        """Waits for the next assignment, step or late masks."""
        try:  # the next step has usually arrived already, and a poll costs more than a read
            message = None if self.is_leaving else self._read()
        except zmq.Again:
            message = None
        while not message:
            message = self.poll(timeout_ms=None)
        return message

    def poll(self, timeout_ms: int | None = 0) -> ToWorker | None:
        """Handles one event, and returns its message if `receive` would."""
        events = dict(self._poller.poll(timeout_ms))
        if self._leave_asked in events:
            os.read(self._leave_asked, 1)
            self.send(ToScheduler(leave=Leave()))
        if self._disconnects in events:
            while self._socket.poll(0):  # the last message may be a retirement or a refusal
                self._read()
            raise self._lost()
        return self._read() if self._socket in events else None

    def _read(self) -> ToWorker | None:
        try:
            message = ToWorker.FromString(sockets.receive(self._socket))
        except DecodeError:
            log.warning("dropped a message that is not of the worker protocol")
            return None
        self._has_received = True
        match kind := message.WhichOneof("kind"):
            case "assignment" | "step" | "late_masks":
                return message
            case "probe" | None:
                return None
            case "retirement":
                raise RetiredError
            case "dismissal":
                reason = message.dismissal.reason
                if message.dismissal.may_rejoin:
                    raise LinkLostError(reason)
                raise RefusedError(f"the scheduler refused this worker: {reason}")
            case _:
                assert_never(kind)

    def close(self) -> None:
        self._socket.disable_monitor()
        self._disconnects.close(linger=0)
        self._socket.close()
        os.close(self._leave_asked)
        os.close(self._ask_to_leave)

    def _lost(self) -> LinkLostError:
        if self._has_received:
            return LinkLostError("the connection closed")
        return LinkLostError(
            "the handshake failed: is this its --worker-bind address, and the link secret the "
            "same? A worker of another user, or on another host, needs --link-secret on both ends"
        )


def _needs_ipv6(address: str) -> bool:
    """ZeroMQ tries only one of a name's addresses, so IPv6 must be on only where it is needed."""
    if not address.startswith("tcp://") or not (host := addresses.host_of(address)):
        return False
    try:
        return addresses.family_of(host) == socket.AF_INET6
    except OSError as error:
        raise LinkLostError(f"cannot resolve {host}: {error.strerror}") from error
