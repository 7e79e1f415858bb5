"""The worker's end of one connection to the scheduler."""

import os

import structlog
import zmq
from google.protobuf.message import DecodeError

from octavo_common import sockets
from octavo_common.errors import FatalError
from octavo_common.protos.worker_pb2 import Leave, ToScheduler, ToWorker

log = structlog.get_logger()


class LinkLostError(Exception):
    """The scheduler has forgotten this worker, which may join again on a new link."""


class RetiredError(Exception):
    """The worker was drained, and is to exit."""


class Link:
    def __init__(self, address: str, keys: sockets.LinkKeys | None) -> None:
        context: zmq.SyncContext = zmq.Context.instance()
        self._socket = context.socket(zmq.DEALER)
        sockets.configure(self._socket, address)
        self._socket.rcvhwm = 0  # probes pile up during a download, and must not block heartbeats
        if keys:
            self._socket.curve_publickey, self._socket.curve_secretkey = keys.worker
            self._socket.curve_serverkey = keys.scheduler.public
        self._disconnects = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._leave_asked, self._ask_to_leave = os.pipe()
        self._poller = zmq.Poller()
        for source in (self._socket, self._disconnects, self._leave_asked):
            self._poller.register(source, zmq.POLLIN)
        self._has_heard = self.is_leaving = False
        try:
            self._socket.connect(address)  # ZeroMQ keeps trying until the scheduler is there
        except zmq.ZMQError as error:
            raise FatalError(f"{address} is not such as tcp://HOST:PORT or ipc://PATH") from error

    def send(self, message: ToScheduler) -> None:
        try:
            self._socket.send(message.SerializeToString(), zmq.DONTWAIT)
        except zmq.Again as error:
            raise self._lost() from error

    def ask_to_leave(self) -> None:
        """Safe in a signal handler, which must not touch the socket."""
        self.is_leaving = True
        os.write(self._ask_to_leave, b"!")

    def receive(self) -> ToWorker:
        """The next assignment or step."""
        while True:
            events = dict(self._poller.poll())
            if self._leave_asked in events:
                os.read(self._leave_asked, 1)
                self.send(ToScheduler(leave=Leave()))
            if self._disconnects in events:
                raise self._lost()
            if self._socket not in events:
                continue
            try:
                message = ToWorker.FromString(self._socket.recv())
            except DecodeError:
                log.warning("dropped a message that is not of the worker protocol")
                continue
            self._has_heard = True
            if message.HasField("retirement"):
                raise RetiredError
            if message.HasField("dismissal"):
                if message.dismissal.may_rejoin:
                    raise LinkLostError(message.dismissal.reason)
                raise FatalError(f"the scheduler refused this worker: {message.dismissal.reason}")
            if message.HasField("assignment") or message.HasField("step"):
                return message

    def close(self) -> None:
        self._socket.disable_monitor()
        self._disconnects.close(linger=0)
        self._socket.close()
        os.close(self._leave_asked)
        os.close(self._ask_to_leave)

    def _lost(self) -> LinkLostError:
        if self._has_heard:
            return LinkLostError("the connection closed")
        return LinkLostError(
            "the handshake failed: is this its --worker-bind address, and the link secret the same?"
        )
