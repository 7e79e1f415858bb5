"""The API's two ports, which the scheduler holds while it runs, and its front ends share."""

import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from octavo_common import addresses
from octavo_common.errors import FatalError
from octavo_scheduler.config import SchedulerConfig

_BACKLOG = 4096
_ENOUGH_OPEN_FILES = 1 << 20


class Ports:
    """Takes both ports at once, so that a clash shows before anything slow has started.

    Front ends inherit the HTTP socket. gRPC cannot take over a socket, so each front end binds its
    own. Until one has, a placeholder holds the port, and a lock keeps any other Octavo off it.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        with _listen(config, config.grpc_port, "--grpc-port") as trial:
            family = trial.family
            address = trial.getsockname()
        self.grpc_port: int = address[1]
        self._grpc_placeholder = socket.socket(family)  # it never listens, so it gets no calls
        self._grpc_placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._grpc_lock = socket.socket(socket.AF_UNIX)
        with _naming_the_port(config, self.grpc_port, "--grpc-port"):
            self._grpc_placeholder.bind(address)
            self._grpc_lock.bind(f"\0octavo {address[0]} {self.grpc_port}")  # a name, not a file

        self.http_socket = _listen(config, config.http_port, "--http-port")
        # Connections inherit it. Without it, a reply's second write waits 40 ms for an ACK.
        self.http_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.http_port: int = self.http_socket.getsockname()[1]

    def close(self) -> None:
        self._grpc_placeholder.close()
        self._grpc_lock.close()
        self.http_socket.close()


def raise_open_file_limit() -> None:
    """Raises the soft limit, often only 1,024, to the hard one. Each connection needs a file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_OPEN_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _listen(config: SchedulerConfig, port: int, flag: str) -> socket.socket:
    host = config.host.strip("[]")
    with _naming_the_port(config, port, flag):
        family = addresses.family_of(host)
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=family == socket.AF_INET6
        )


@contextmanager
def _naming_the_port(config: SchedulerConfig, port: int, flag: str) -> Iterator[None]:
    """Turns a failure to bind into an error that names the port and its flag."""
    try:
        yield
    except OSError as error:
        address = config.address(port)
        raise FatalError(
            f"cannot listen on {address} (--host, {flag}): {error.strerror}"
        ) from error
