"""The API's two ports, which the scheduler holds while it runs, and its front ends share."""

import resource
import socket
from contextlib import suppress

from octavo_common.errors import FatalError
from octavo_scheduler.config import SchedulerConfig

_BACKLOG = 4096
_ENOUGH_OPEN_FILES = 1 << 20


class Ports:
    """Takes both ports at once, so that a clash shows before anything slow has started.

    Front ends inherit the HTTP socket. gRPC cannot take over a socket, so each front end binds its
    own with SO_REUSEPORT, beside a placeholder here that keeps any other Octavo off the port.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        # Without SO_REUSEPORT, this fails if another server or placeholder has the port.
        with _listen(config, config.grpc_port, "--grpc-port") as probe:
            family = probe.family
            address = probe.getsockname()
        self._grpc_placeholder = socket.socket(family)  # it never listens, so it gets no calls
        self._grpc_placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._grpc_placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._grpc_placeholder.bind(address)
        # That let it bind beside a former server's closed connections, but would let others in.
        self._grpc_placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        self.grpc_port: int = address[1]

        self.http_socket = _listen(config, config.http_port, "--http-port")
        # Connections inherit it. Without it, a reply's second write waits 40 ms for an ACK.
        self.http_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.http_port: int = self.http_socket.getsockname()[1]

    def close(self) -> None:
        self._grpc_placeholder.close()
        self.http_socket.close()


def raise_open_file_limit() -> None:
    """Raises the soft limit, often only 1,024, to the hard one. Each connection needs a file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_OPEN_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _listen(config: SchedulerConfig, port: int, flag: str) -> socket.socket:
    host = config.host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        address = config.address(port)
        raise FatalError(
            f"cannot listen on {address} (--host, {flag}): {error.strerror}"
        ) from error
