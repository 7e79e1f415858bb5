"""The HTTP server: probes, metrics and OpenAI's API."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from octavo_common.errors import FatalError
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.engine.engine import Engine
from octavo_scheduler.frontend.auth import Keys, Scope
from octavo_scheduler.frontend.http import errors as http_errors
from octavo_scheduler.frontend.openai.routes import add_routes
from octavo_scheduler.frontend.validation.validator import Validator


def make_app(engine: Engine, validator: Validator, keys: Keys) -> FastAPI:
    # Every route is async, since the engine may be touched only from the event loop.
    app = FastAPI(title="Octavo", openapi_url=None)
    http_errors.add_handlers(app)
    add_routes(app, engine, validator, keys)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"alive": True})

    @app.get("/ready")
    async def ready() -> Response:
        return JSONResponse({"ready": engine.is_ready}, 200 if engine.is_ready else 503)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        keys.check(Scope.ADMIN, request.headers.get("authorization", ""))
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the scheduler decides when to stop


class HttpServer:
    def __init__(self, config: SchedulerConfig) -> None:
        """Takes the port at once, so that a clash shows before anything slow has started."""
        self._config, host = config, config.host.strip("[]")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, config.http_port), family=family)
        except OSError as error:
            raise FatalError(
                f"cannot listen on {config.address(config.http_port)} (--host, --http-port): "
                f"{error.strerror}"
            ) from error
        # Connections inherit it. Without it, a reply's second write waits 40 ms for an ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.address = config.address(self._socket.getsockname()[1])

    def start(self, engine: Engine, validator: Validator, keys: Keys) -> None:
        settings = uvicorn.Config(
            make_app(engine, validator, keys),
            ssl_certfile=self._config.ssl_certfile,
            ssl_keyfile=self._config.ssl_keyfile,
            lifespan="off",
            log_config=None,
            log_level="error",
            timeout_keep_alive=75,  # longer than clients and balancers keep an idle connection
            timeout_graceful_shutdown=1,
        )
        self._server = _Uvicorn(settings)
        self._serving = asyncio.create_task(self._server.serve([self._socket]))

    async def stop(self) -> None:
        self._server.should_exit = True
        await self._serving
