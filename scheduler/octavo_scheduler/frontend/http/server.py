"""The HTTP server: probes, metrics and OpenAI's API."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.frontend.auth import Keys, Scope
from octavo_scheduler.frontend.engine_client import EngineClient
from octavo_scheduler.frontend.http import errors
from octavo_scheduler.frontend.http.connections import Acceptor, HttpProtocol
from octavo_scheduler.frontend.openai.routes import add_routes
from octavo_scheduler.frontend.validation.checks import MAX_SILENT_SECONDS
from octavo_scheduler.frontend.validation.validator import Validator


def make_app(engine: EngineClient, validator: Validator, keys: Keys) -> FastAPI:
    # Every route is async, since the engine client may be used only from the event loop.
    app = FastAPI(title="Octavo", openapi_url=None)
    errors.add_handlers(app, engine.count_error)
    add_routes(app, engine, validator, keys)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"alive": engine.is_alive}, 200 if engine.is_alive else 503)

    @app.get("/ready")
    async def ready() -> Response:
        return JSONResponse({"ready": engine.is_ready}, 200 if engine.is_ready else 503)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        keys.check(Scope.ADMIN, request.headers.get("authorization", ""))
        return Response(await engine.metrics(), media_type=CONTENT_TYPE_LATEST)

    return app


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
        keys: Keys,
    ) -> None:
        self._listener = listener
        self._pacer = engine.pacer
        self._settings = uvicorn.Config(
            make_app(engine, validator, keys),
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
        self._acceptor = Acceptor(self._listener, self._serve, self._pacer)

    async def stop(self) -> None:
        self._acceptor.close()
        self._uvicorn.should_exit = True
        await self._serving

    async def _serve(self, connection: socket.socket) -> None:
        tls = self._settings.ssl
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: HttpProtocol(self._settings, self._uvicorn.server_state, app_state={}),
            connection,
            ssl=tls,
            ssl_handshake_timeout=MAX_SILENT_SECONDS if tls else None,
        )
