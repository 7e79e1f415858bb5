"""Our errors over HTTP, each with its status, and in the calling API's shape."""

import math
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.frontend.http.anthropic import errors as anthropic_errors
from octavo_scheduler.frontend.http.openai import errors as openai_errors
from octavo_scheduler.frontend.request import CallInfo
from octavo_scheduler.teams import ANYONE

MESSAGES_PATH = "/v1/messages"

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
    Reason.RATE_LIMITED: 429,
    Reason.SLOW_READER: 429,
    Reason.ADAPTER_DOES_NOT_FIT: 500,
    Reason.CRASHES_WORKERS: 500,
    Reason.NON_FINITE_LOGITS: 500,
    Reason.NO_WORKERS: 503,
    Reason.SHUTTING_DOWN: 503,
}


def body(error: RequestError, path: str = "", status: int = 0) -> dict[str, Any]:
    """The error's JSON, in the shape of the API that serves `path`."""
    shaped = anthropic_errors.body if path.startswith(MESSAGES_PATH) else openai_errors.body
    return shaped(error, status or _STATUSES[error.reason])


def response(error: RequestError, path: str = "") -> Response:
    status = _STATUSES[error.reason]
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    if status == 429:  # OpenAI's and Anthropic's clients prefer the second header
        wait = error.retry_after_ms or 1000
        headers = {"Retry-After": str(math.ceil(wait / 1000)), "Retry-After-Ms": str(wait)}
    return JSONResponse(body(error, path), status, headers)


def call_info(request: Request) -> CallInfo:
    return CallInfo(request.scope["path"], request.headers, team=request.scope.get("team", ANYONE))


def add_handlers(app: FastAPI, report_error: Callable[[RequestError, CallInfo], None]) -> None:
    """Makes the app answer both our errors and its own in the calling API's shape."""

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        report_error(error, call_info(request))
        return response(error, request.scope["path"])

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"there is no {request.method} {request.scope['path'][:200]}"
        refusal = RequestError(Reason.UNKNOWN_ROUTE, message)
        report_error(refusal, call_info(request))
        content = body(refusal, request.scope["path"], error.status_code)
        return JSONResponse(content, error.status_code, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def caller_left(_request: Request, _error: ClientDisconnect) -> Response:
        return Response(status_code=400)  # the caller has left, so nobody reads this
