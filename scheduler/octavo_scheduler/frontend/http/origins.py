"""`--allowed-origins`: which web pages may call the server from a browser."""

import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo_common.errors import FatalError
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.frontend.http import errors
from octavo_scheduler.frontend.request import REQUEST_ID_HEADER, CallInfo


def guarded(
    app: ASGIApp, option: list[str] | None, report_error: Callable[[RequestError, CallInfo], None]
) -> ASGIApp:
    """The app, with CORS for the allowed origins, and a refusal for any other.

    CORS alone only hides the reply: a browser sends a `text/plain` POST without asking first.
    """
    allowed = _parsed(option or [])
    with_cors = CORSMiddleware(
        app,
        allow_origins=allowed,
        allow_methods=["GET", "HEAD", "POST"],
        allow_headers=["*"],
        expose_headers=[REQUEST_ID_HEADER, "retry-after"],
    )

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is not None and ("*" in allowed or origin in allowed):
            await with_cors(scope, receive, send)
        elif origin is None or origin.partition("://")[2] == headers.get("host"):
            await app(scope, receive, send)
        else:
            message = f"pages of {origin[:200]} may not call this server (--allowed-origins)"
            refusal = RequestError(Reason.ORIGIN_NOT_ALLOWED, message)
            report_error(refusal, CallInfo(scope["path"], headers))
            await errors.response(refusal, scope["path"])(scope, receive, send)

    return call


def _parsed(values: list[str]) -> list[str]:
    """The origins as browsers send them. vLLM takes them as one JSON list, which works too."""
    origins = []
    for each in re.findall(r"""[^\s,"']+""", " ".join(values)):
        if not each.strip("[]"):
            continue
        origin = each.lower().rstrip("/")
        if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*]+", origin):
            raise FatalError(
                f"--allowed-origins: {each} is not like https://app.example:8443, or *"
            )
        origins.append(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin))
    return origins
