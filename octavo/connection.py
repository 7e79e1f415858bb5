"""gRPC channels and credentials for the clients."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from octavo.errors import invalid
from octavo_common.options import option

DEFAULT_ADDRESS = "127.0.0.1:50051"

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # A long unary call sends no data, so keepalive pings are needed to detect a dead server.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]


@dataclass(frozen=True)
class TlsConfig:
    """A client's TLS options."""

    tls: bool = option(False, "Connect with TLS, trusting the default root certificates.")
    ca_file: Path | None = option(
        None, "Connect with TLS, trusting the CA in this PEM file.", exists=True, dir_okay=False
    )


def open_channel(address: str, security: TlsConfig | None = None, library: Any = grpc) -> Any:
    """Opens a channel, with TLS if `security` asks for it. `library` is grpc or grpc.aio."""
    if address.startswith(("http://", "https://")):
        raise invalid("address", f"is the gRPC HOST:PORT, such as {DEFAULT_ADDRESS}, not a URL")
    if security and (security.tls or security.ca_file):
        try:
            roots = security.ca_file.read_bytes() if security.ca_file else None
        except OSError as error:
            raise invalid("ca_file", f"cannot read {security.ca_file}: {error.strerror}") from None
        return library.secure_channel(address, grpc.ssl_channel_credentials(roots), _OPTIONS)
    return library.insecure_channel(address, _OPTIONS)


def bearer(keys: str | None) -> tuple[tuple[str, str], ...]:
    """Returns the authorization metadata for an API key, or nothing if there is no key.

    `keys` may list several, because clients and servers read the same environment variable. The
    first is used.
    """
    listed = (keys or "").replace(",", " ").split()
    if listed and not (listed[0].isascii() and listed[0].isprintable()):
        raise invalid("the key", "must be printable ASCII")
    return (("authorization", f"Bearer {listed[0]}"),) if listed else ()
