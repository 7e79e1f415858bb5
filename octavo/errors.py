"""The one exception of the Python clients."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from octavo.replies import Reply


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
        self.code = code  # gRPC's name for the status
        self.reason = reason  # such as "QUEUE_FULL"; empty if the server gave none
        self.field = field
        self.retry_after = retry_after  # seconds, if the server invites a retry
        self.outcomes: list[Reply | Error] = []  # from `LLM`: what came of every prompt


def invalid(field: str, message: str) -> Error:
    return Error(f"{field}: {message}", reason="INVALID_FIELD", field=field)


@contextmanager
def translated(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as failure:
        raise _error(failure, address) from None


def _error(failure: Any, address: str) -> Error:
    error = Error(failure.details() or "", failure.code().name)
    trailers = {name: value for name, value in failure.trailing_metadata() or ()}  # noqa: C416
    for detail in status_pb2.Status.FromString(
        trailers.get("grpc-status-details-bin", b"")
    ).details:
        if detail.Unpack(info := error_details_pb2.ErrorInfo()):
            error.reason, error.field = info.reason, info.metadata.get("field", "")
        elif detail.Unpack(retry := error_details_pb2.RetryInfo()):
            error.retry_after = retry.retry_delay.ToTimedelta().total_seconds()
    if not error.reason:  # it is gRPC's own, and says nothing of where
        error.args = (f"{address}: {error.code}: {error}",)
    return error
