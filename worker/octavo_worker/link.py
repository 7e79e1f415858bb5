"""The worker's end of one connection to the scheduler."""

import structlog
import zmq
from google.protobuf.message import DecodeError

from octavo_common import sockets
from octavo_common.errors import FatalError
from octavo_common.protos.worker_pb2 import ToScheduler, ToWorker

log = structlog.get_logger()


class LinkLostError(Exception):
    """The scheduler has forgotten this worker, which may join again on a new link."""


class Link:
    def __init__(self, address: str) -> None:
        context: zmq.SyncContext = zmq.Context.instance()
        self._socket = context.socket(zmq.DEALER)
        sockets.configure(self._socket)
        self._socket.rcvhwm = 0  # probes pile up during a download, and must not block heartbeats
        self._disconnects = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._disconnects, zmq.POLLIN)
        try:
            self._socket.connect(address)  # ZeroMQ keeps trying until the scheduler is there
        except zmq.ZMQError as error:
            raise FatalError(
                f"--scheduler {address} is not such as tcp://HOST:PORT or ipc://PATH"
            ) from error

    def send(self, message: ToScheduler) -> None:
        self._socket.send(message.SerializeToString())

    def receive(self) -> ToWorker:
        """The next assignment or step."""
        while True:
            if self._disconnects in dict(self._poller.poll()):
                raise LinkLostError("the connection closed")
            try:
                message = ToWorker.FromString(self._socket.recv())
            except DecodeError:
                log.warning("dropped a message that is not of the worker protocol")
                continue
            if message.HasField("dismissal"):
                if message.dismissal.may_rejoin:
                    raise LinkLostError(message.dismissal.reason)
                raise FatalError(f"the scheduler refused this worker: {message.dismissal.reason}")
            if not message.HasField("probe"):
                return message

    def close(self) -> None:
        self._socket.disable_monitor()
        self._disconnects.close(linger=0)
        self._socket.close()
