"""Our errors over HTTP, in OpenAI's shape."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.frontend.request import CallInfo

_STATUSES = {
    Reason.INVALID_FIELD: 400,
    Reason.UNKNOWN_FIELD: 400,
    Reason.CONTEXT_LENGTH_EXCEEDED: 400,
    Reason.MALFORMED_REQUEST: 400,
    Reason.BAD_KEY: 401,
    Reason.ORIGIN_NOT_ALLOWED: 403,
    Reason.MODEL_NOT_FOUND: 404,
    Reason.UNKNOWN_ROUTE: 404,
    Reason.MESSAGE_TOO_LARGE: 413,
    Reason.QUEUE_FULL: 429,
    Reason.SLOW_READER: 429,
    Reason.ADAPTER_DOES_NOT_FIT: 500,
    Reason.CRASHES_WORKERS: 500,
    Reason.NON_FINITE_LOGITS: 500,
    Reason.NO_WORKERS: 503,
    Reason.SHUTTING_DOWN: 503,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def body(error: RequestError) -> dict[str, Any]:
    status = _STATUSES[error.reason]
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    details = {"message": str(error), "type": kind, "param": error.field or None}
    return {"error": details | {"code": error.reason.name}}


def response(error: RequestError) -> Response:
    status = _STATUSES[error.reason]
    return JSONResponse(body(error), status, _HEADERS.get(status))


def call_info(request: Request) -> CallInfo:
    return CallInfo(request.scope["path"], request.headers)


def add_handlers(app: FastAPI, report_error: Callable[[RequestError, CallInfo], None]) -> None:
    """Has the app answer our errors, and its own, in that shape."""

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        report_error(error, call_info(request))
        return response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"there is no {request.method} {request.scope['path'][:200]}"
        refusal = RequestError(Reason.UNKNOWN_ROUTE, message)
        report_error(refusal, call_info(request))
        return JSONResponse(body(refusal), error.status_code, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def caller_left(_request: Request, _error: ClientDisconnect) -> Response:
        return Response(status_code=400)  # which nobody reads
