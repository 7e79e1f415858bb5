"""How a command reaches a server."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc

from octavo_common.errors import FatalError
from octavo_common.options import option

_OPTIONS = [("grpc.max_receive_message_length", -1)]


@dataclass(frozen=True)
class TlsConfig:
    tls: bool = option(False, "Connect with TLS, trusting the usual authorities.")
    ca_file: Path | None = option(
        None, "Connect with TLS, trusting this PEM file.", exists=True, dir_okay=False
    )


def open_channel(address: str, security: TlsConfig | None = None) -> grpc.Channel:
    if security and (security.tls or security.ca_file):
        roots = security.ca_file.read_bytes() if security.ca_file else None
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(roots), _OPTIONS)
    return grpc.insecure_channel(address, _OPTIONS)


@contextmanager
def connect(address: str, security: TlsConfig | None) -> Iterator[grpc.Channel]:
    """A channel whose failed calls end the command with one line."""
    with open_channel(address, security) as channel:
        try:
            yield channel
        except grpc.RpcError as error:
            raise FatalError(f"{address}: {error.code().name}: {error.details()}") from error


def bearer(keys: str | None) -> tuple[tuple[str, str], ...]:
    """The variable may be a server's too, which lists several keys. Any of them will do."""
    listed = (keys or "").replace(",", " ").split()
    return (("authorization", f"Bearer {listed[0]}"),) if listed else ()
