"""The exception that the Python clients raise."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from octavo.replies import Reply

# The likely cause of a failed connection, keyed by a regex for gRPC's message.
_HINTS = {
    "WRONG_VERSION_NUMBER": "the server seems to have no TLS, so leave out --tls and --ca-file",
    "CERTIFICATE_VERIFY_FAILED": "give the CA of the server's certificate as --ca-file (ca_file)",
    "http1|parsing HTTP/2": "this seems to be the HTTP port, and the address is the gRPC one",
    "failed to connect.*(Socket closed|reset by peer|Broken pipe)": (
        "if the server has TLS, give --tls or --ca-file (tls, ca_file)"
    ),
}


class Error(Exception):
    """A request was refused, or failed."""

    def __init__(
        self,
        message: str,
        code: str = "INVALID_ARGUMENT",
        reason: str = "",
        field: str = "",
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code  # the gRPC status name, such as "UNAVAILABLE"
        self.reason = reason  # such as "QUEUE_FULL"; empty if the server gave none
        self.field = field  # the request field at fault, if any
        self.retry_after = retry_after  # seconds to wait, if the server suggests a retry
        self.metadata: dict[str, str] = {}  # the error's details, such as "max_model_len"
        self.outcomes: list[Reply | Error] = []  # set by `LLM`: each prompt's reply or error


def invalid(field: str, message: str) -> Error:
    """Returns the error for a bad value that the client finds before it calls the server."""
    return Error(f"{field}: {message}", reason="INVALID_FIELD", field=field)


@contextmanager
def translated(address: str) -> Iterator[None]:
    """Re-raises a gRPC error as an `Error`."""
    try:
        yield
    except grpc.RpcError as failure:
        raise _error(failure, address) from None


def _error(failure: Any, address: str) -> Error:
    """Builds an `Error` from a failed call's status and its error details."""
    error = Error(failure.details() or "", failure.code().name)
    trailers = {name: value for name, value in failure.trailing_metadata() or ()}  # noqa: C416
    status = status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b""))
    for detail in status.details:
        if detail.Unpack(info := error_details_pb2.ErrorInfo()):
            error.reason = info.reason
            error.metadata = dict(info.metadata)
            error.field = info.metadata.get("field", "")
        elif detail.Unpack(retry := error_details_pb2.RetryInfo()):
            error.retry_after = retry.retry_delay.ToTimedelta().total_seconds()
    if not error.reason:  # the error came from gRPC itself, so add which server it was
        hints = [hint for sign, hint in _HINTS.items() if re.search(sign, str(error))]
        error.args = ("; ".join([f"{address}: {error.code}: {error}", *hints[:1]]),)
    return error
