"""The HTTP server: probes, metrics and OpenAI's API."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import ASGIApp, Message, Receive, Send
from starlette.types import Scope as AsgiScope

from octavo_scheduler.access.keys import Scope
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.frontend.engine_client import EngineClient
from octavo_scheduler.frontend.http import errors, origins
from octavo_scheduler.frontend.http.connections import Acceptor, HttpProtocol, SmallReads
from octavo_scheduler.frontend.http.routes import add_routes
from octavo_scheduler.frontend.request import REQUEST_ID_HEADER, CallInfo
from octavo_scheduler.frontend.validation.checks import MAX_SILENT_SECONDS
from octavo_scheduler.frontend.validation.validator import Validator

_TLS_HANDSHAKE = b"\x16"  # the first byte that a TLS client sends


def make_app(engine: EngineClient, validator: Validator) -> FastAPI:
    # Every route is async, since the engine client may be used only from the event loop.
    app = FastAPI(title="Octavo", openapi_url=None)
    errors.add_handlers(app, engine.report_error)
    add_routes(app, engine, validator)

    release = {"version": version("octavo")}

    @app.get("/version")
    async def get_version() -> dict[str, str]:
        return release

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        return JSONResponse({"alive": engine.is_alive}, 200 if engine.is_alive else 503)

    @app.get("/ready")
    @app.head("/ready", include_in_schema=False)
    async def ready() -> Response:
        return JSONResponse({"ready": engine.is_ready}, 200 if engine.is_ready else 503)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        engine.keys.check(Scope.STATUS, "/metrics", request.headers.get("authorization", ""))
        return Response(await engine.metrics(), media_type=CONTENT_TYPE_LATEST)

    return app


def _echoing_request_id(app: ASGIApp) -> ASGIApp:
    """Gives any X-Request-Id back in the reply, whatever its route and its status."""
    name = REQUEST_ID_HEADER.encode()

    async def call(scope: AsgiScope, receive: Receive, send: Send) -> None:
        echoed = [header for header in scope["headers"] if header[0] == name][:1]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], *echoed]}
            await send(message)

        await app(scope, receive, send_with_id if echoed else send)

    return call


class _Uvicorn(uvicorn.Server):
    """A uvicorn that leaves signals alone, since the scheduler decides when to stop."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class HttpServer:
    """One front end's share of the HTTP port. uvicorn serves the connections that it accepts."""

    def __init__(
        self,
        config: SchedulerConfig,
        listener: socket.socket,
        engine: EngineClient,
        validator: Validator,
    ) -> None:
        self._listener = listener
        self._engine = engine
        app = make_app(engine, validator)
        self._settings = uvicorn.Config(
            _echoing_request_id(origins.guarded(app, config, engine.report_error)),
            http=HttpProtocol,
            ws="none",
            ssl_certfile=config.ssl_certfile,
            ssl_keyfile=config.ssl_keyfile,
            lifespan="off",
            log_config=None,
            log_level="error",
            timeout_keep_alive=75,  # longer than clients and balancers keep an idle connection
            timeout_graceful_shutdown=1,
        )
        self._settings.load()
        self._uvicorn = _Uvicorn(self._settings)

    def start(self) -> None:
        self._serving = asyncio.create_task(self._uvicorn.serve(sockets=[]))
        self._acceptor = Acceptor(self._listener, self._serve, self._engine.pacer)

    async def stop(self) -> None:
        self._acceptor.close()
        self._uvicorn.should_exit = True
        await self._serving

    async def _serve(self, connection: socket.socket, start: bytes) -> None:
        tls = self._settings.ssl
        if start.startswith(_TLS_HANDSHAKE) != bool(tls):
            self._refuse(
                connection,
                "this port has TLS, and the caller sent plain text: use https://"
                if tls
                else "this port has no TLS, and the caller began a TLS handshake: use http://",
            )
            return
        await asyncio.get_running_loop().connect_accepted_socket(
            self._make_protocol,
            connection,
            ssl=tls,
            ssl_handshake_timeout=MAX_SILENT_SECONDS if tls else None,
        )

    def _make_protocol(self) -> SmallReads:
        protocol = HttpProtocol(self._settings, self._uvicorn.server_state, app_state={})
        protocol.on_malformed = lambda: self._report_malformed("the request is not valid HTTP/1.1")
        return SmallReads(protocol)

    def _refuse(self, connection: socket.socket, message: str) -> None:
        """Answers in plain text, and closes the connection."""
        body = bytes(errors.response(self._report_malformed(message)).body)
        head = (
            b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-type: application/json\r\n"
        )
        with connection:
            connection.recv(1 << 16)  # closing it with unread data would discard the reply
            connection.send(head + b"content-length: %d\r\n\r\n%b" % (len(body), body))

    def _report_malformed(self, message: str) -> RequestError:
        error = RequestError(Reason.MALFORMED_REQUEST, message)
        self._engine.report_error(error, CallInfo())
        return error
