"""Checks every gRPC call's key and message, and turns our errors into statuses."""

import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health
from grpc_status import rpc_status

from octavo_scheduler.errors import Reason, RequestError, invalid
from octavo_scheduler.frontend.auth import Keys, Scope
from octavo_scheduler.frontend.request import REQUEST_ID_HEADER, CallInfo
from octavo_scheduler.frontend.validation import checks

Context = grpc.aio.ServicerContext[Any, Any]
current_call = ContextVar[CallInfo]("current_call")  # for the services; each call has its own task

GENERATION = "octavo.v1.GenerationService"
ADMIN = "octavo.v1.AdminService"
_SCOPES = {GENERATION: Scope.API, ADMIN: Scope.ADMIN}
_CODES = {
    Reason.INVALID_FIELD: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.UNKNOWN_FIELD: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.CONTEXT_LENGTH_EXCEEDED: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.MODEL_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.WORKER_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.UNKNOWN_ROUTE: grpc.StatusCode.UNIMPLEMENTED,
    Reason.BAD_KEY: grpc.StatusCode.UNAUTHENTICATED,
    Reason.ADAPTER_DOES_NOT_FIT: grpc.StatusCode.INTERNAL,
    Reason.CRASHES_WORKERS: grpc.StatusCode.INTERNAL,
    Reason.QUEUE_FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.SLOW_READER: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.NO_WORKERS: grpc.StatusCode.UNAVAILABLE,
    Reason.SHUTTING_DOWN: grpc.StatusCode.UNAVAILABLE,
    Reason.NON_FINITE_LOGITS: grpc.StatusCode.INTERNAL,
}
_MAX_ERROR_LENGTH = 500  # a status travels in headers, which clients cap at a few kilobytes


def _call_info(route: str, context: Context) -> CallInfo:
    headers = {k: v for k, v in context.invocation_metadata() or () if isinstance(v, str)}
    remaining = context.time_remaining()
    if remaining is None:
        return CallInfo(route, headers)
    # A caller whose deadline passes cancels the call, a little before our copy of it does:
    # the timeout took time to get here, and was rounded up.
    return CallInfo(route, headers, time.monotonic() + 0.99 * remaining - min(0.1, remaining / 4))


def _echoed(call: CallInfo) -> tuple[tuple[str, str], ...]:
    """The metadata that gives the caller its x-request-id back."""
    value = call.request_id
    return (
        ((REQUEST_ID_HEADER, value),) if value and value.isascii() and value.isprintable() else ()
    )


class CallInterceptor(grpc.aio.ServerInterceptor):
    """Refuses a call without the right key before its message is read, and wraps our services."""

    def __init__(self, keys: Keys, report_error: Callable[[RequestError, CallInfo], None]) -> None:
        self._keys = keys
        self._report_error = report_error

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        route = handler_call_details.method
        service = route.strip("/").partition("/")[0]
        key = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        try:
            if service != health.SERVICE_NAME:
                self._keys.check(_SCOPES.get(service, Scope.EITHER), str(key))
        except RequestError as error:
            return self._refusing(route, error)
        handler = await continuation(handler_call_details)
        if not handler:
            unknown = RequestError(Reason.UNKNOWN_ROUTE, f"there is no method {route[:200]}")
            return self._refusing(route, unknown)
        return self._wrapped(route, handler) if service in _SCOPES else handler

    def _refusing(self, route: str, error: RequestError) -> Any:
        async def refuse(_requests: object, context: Context) -> None:
            await self._abort(context, _call_info(route, context), error)

        return grpc.stream_stream_rpc_method_handler(refuse)  # the kind that reads no message first

    def _wrapped(self, route: str, handler: Any) -> Any:
        """The handler, made to refuse a bad message, and to turn our errors into statuses.

        Any x-request-id goes back in the trailers, because headers would stop a client's retries.
        """
        kind = "unary_stream" if handler.response_streaming else "unary_unary"

        async def call(data: bytes, context: Context) -> Any:
            info = _call_info(route, context)
            current_call.set(info)
            if trailers := _echoed(info):
                context.set_trailing_metadata(trailers)
            try:
                try:
                    request = handler.request_deserializer(data)
                except DecodeError as error:
                    raise invalid("", "the request does not parse; is its text UTF-8?") from error
                checks.no_unknown_fields(request)
                return await getattr(handler, kind)(request, context)
            except RequestError as error:
                await self._abort(context, info, error)

        return handler._replace(
            request_deserializer=None, response_serializer=_serialise, **{kind: call}
        )

    async def _abort(self, context: Context, call: CallInfo, error: RequestError) -> None:
        self._report_error(error, call)
        status = _status_of(error)
        await context.abort(
            status.code, status.details, (*status.trailing_metadata, *_echoed(call))
        )


def _serialise(reply: Message | bytes) -> bytes:
    """A handler may have serialised its reply already."""
    return reply if isinstance(reply, bytes) else reply.SerializeToString()


def _status_of(error: RequestError) -> Any:
    """The error's gRPC status, with its reason and field as details."""
    message = str(error).encode()[:_MAX_ERROR_LENGTH].decode(errors="ignore")
    rich = status_pb2.Status(code=_CODES[error.reason].value[0], message=message)
    metadata = {"field": error.field} if error.field else {}
    metadata |= {name: str(number) for name, number in error.numbers.items()}
    rich.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=error.reason.name, domain="octavo", metadata=metadata)
    )
    if error.reason is Reason.QUEUE_FULL:
        rich.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": 1}))
    return rpc_status.to_status(rich)
