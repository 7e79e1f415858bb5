"""Checks every gRPC call's key and message, and turns our errors into statuses."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health
from grpc_status import rpc_status

from octavo_scheduler.access.keys import Scope
from octavo_scheduler.errors import Reason, RequestError, invalid
from octavo_scheduler.frontend.engine_client import EngineClient
from octavo_scheduler.frontend.request import REQUEST_ID_HEADER, CallInfo
from octavo_scheduler.frontend.validation import checks
from octavo_scheduler.teams import ANYONE, Team

Context = grpc.aio.ServicerContext[Any, Any]
current_call = ContextVar[CallInfo]("current_call")  # for the services; each call has its own task

GENERATION = "octavo.v1.GenerationService"
ADMIN = "octavo.v1.AdminService"
_SCOPES = {GENERATION: Scope.API, ADMIN: Scope.CHANGE}  # by service, unless the method is listed
_SCOPES[f"/{ADMIN}/GetStats"] = Scope.STATUS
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
    Reason.RATE_LIMITED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.CANNOT_RESUME: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.STATE_NOT_SAVED: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.SLOW_READER: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.NO_WORKERS: grpc.StatusCode.UNAVAILABLE,
    Reason.SHUTTING_DOWN: grpc.StatusCode.UNAVAILABLE,
    Reason.NON_FINITE_LOGITS: grpc.StatusCode.INTERNAL,
}
_MAX_DRAINING = 4
_DRAIN_SECONDS = 1
_MAX_ERROR_LENGTH = 500  # a status travels in headers, which clients cap at a few kilobytes


def _call_info(route: str, context: Context, team: Team = ANYONE) -> CallInfo:
    headers = {k: v for k, v in context.invocation_metadata() or () if isinstance(v, str)}
    remaining = context.time_remaining()
    if remaining is None:
        return CallInfo(route, headers, team=team)
    # A caller whose deadline passes cancels the call, a little before our copy of it does:
    # the timeout took time to get here, and was rounded up.
    deadline = time.monotonic() + 0.99 * remaining - min(0.1, remaining / 4)
    return CallInfo(route, headers, deadline, team)


def _echoed(call: CallInfo) -> tuple[tuple[str, str], ...]:
    """The metadata that gives the caller its x-request-id back."""
    value = call.request_id
    return (
        ((REQUEST_ID_HEADER, value),) if value and value.isascii() and value.isprintable() else ()
    )


class CallInterceptor(grpc.aio.ServerInterceptor):
    """Refuses a call without the right key before its message is parsed, and wraps our services."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._draining = asyncio.Semaphore(_MAX_DRAINING)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        route = handler_call_details.method
        service = route.strip("/").partition("/")[0]
        key = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        scope = _SCOPES.get(route) or _SCOPES.get(service, Scope.ANY)
        try:
            is_open = service == health.SERVICE_NAME
            team = ANYONE if is_open else self._engine.keys.check(scope, route, str(key))
        except RequestError as error:
            return self._refusing(route, error)
        handler = await continuation(handler_call_details)
        if not handler:
            unknown = RequestError(Reason.UNKNOWN_ROUTE, f"there is no method {route[:200]}")
            return self._refusing(route, unknown)
        return self._wrapped(route, handler, team) if service in _SCOPES else handler

    def _refusing(self, route: str, error: RequestError) -> Any:
        async def refuse(requests: AsyncIterator[bytes], context: Context) -> None:
            await self._drain(requests)
            await self._abort(context, _call_info(route, context), error)

        return grpc.stream_stream_rpc_method_handler(refuse)  # this kind reads no message first

    async def _drain(self, requests: AsyncIterator[bytes]) -> None:
        """HAProxy turns a status into CANCELLED if the status comes before the request's end.

        Only a few refused calls are read at once, so callers without a key hold little memory.
        """
        if not self._draining.locked():
            with suppress(TimeoutError):
                async with self._draining, asyncio.timeout(_DRAIN_SECONDS):
                    async for _ in requests:
                        pass

    def _wrapped(self, route: str, handler: Any, team: Team) -> Any:
        """Wraps the handler, to refuse a bad message and to turn our errors into statuses.

        Any x-request-id goes back in the trailers, because headers would stop a client's retries.
        """
        kind = "unary_stream" if handler.response_streaming else "unary_unary"

        async def call(data: bytes, context: Context) -> Any:
            info = _call_info(route, context, team)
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
        self._engine.report_error(error, call)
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
    if wait := error.retry_after_ms:
        rich.details.add().Pack(
            error_details_pb2.RetryInfo(retry_delay=timedelta(milliseconds=wait))
        )
    return rpc_status.to_status(rich)
