"""`--allowed-origins`: which web pages may call the server from a browser."""

import ipaddress
import re
from collections.abc import Callable
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo_common import addresses
from octavo_common.errors import FatalError
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.frontend.http import errors
from octavo_scheduler.frontend.request import REQUEST_ID_HEADER, CallInfo

_PROBES = ("/health", "/ready", "/version")
_PRIVATE_NAME = re.compile(r"[^.]*|.*\.(internal|local)")  # nobody can register these


def guarded(
    app: ASGIApp, config: SchedulerConfig, report_error: Callable[[RequestError, CallInfo], None]
) -> ASGIApp:
    """The app, with CORS for the allowed origins, and a refusal for any other.

    CORS alone only hides the reply: a browser sends a `text/plain` POST without asking first.
    """
    allowed = _parsed(config.allowed_origins or [])
    with_cors = CORSMiddleware(
        app,
        allow_origins=allowed,
        allow_methods=["GET", "HEAD", "POST"],
        allow_headers=["*"],
        expose_headers=[REQUEST_ID_HEADER, "retry-after", "retry-after-ms"],
    )
    has_keys = bool(config.api_key or config.keys_file)
    is_local = addresses.is_loopback(config.published_host or config.host)
    hides_reads = not has_keys and "*" not in allowed and is_local
    allowed_hosts = {_name_in(each.partition("://")[2]) for each in allowed}

    def objection(scope: Scope, origin: str | None, host: str) -> str | None:
        """Why to refuse the call, if at all. DNS rebinding can give a page our own origin."""
        name = _name_in(host)
        if origin is not None:
            is_own = origin.partition("://")[2] == host and (has_keys or _is_fixed(name))
            return None if is_own else f"pages of {origin[:200]} may not call this server"
        # A browser sends no Origin with a page's own GET.
        is_read = scope["method"] in ("GET", "HEAD") and scope["path"] not in _PROBES
        is_public = not (_is_fixed(name) or _PRIVATE_NAME.fullmatch(name) or name in allowed_hosts)
        if hides_reads and is_read and is_public:
            return f"this server has no key, so it does not answer to the name {name[:200]}"
        return None

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is not None and ("*" in allowed or origin in allowed):
            await with_cors(scope, receive, send)
        elif not (message := objection(scope, origin, headers.get("host", ""))):
            await app(scope, receive, send)
        else:
            refusal = RequestError(Reason.ORIGIN_NOT_ALLOWED, f"{message} (--allowed-origins)")
            report_error(refusal, CallInfo(scope["path"], headers))
            await errors.response(refusal, scope["path"])(scope, receive, send)

    return call


def _name_in(host: str) -> str:
    """A Host header without its port."""
    return re.sub(r":\d*$", "", host).strip("[]").lower()


def _is_fixed(name: str) -> bool:
    """Whether the name is an IP address or localhost, which DNS cannot redirect."""
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return name == "localhost" or name.endswith(".localhost")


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
