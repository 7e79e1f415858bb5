"""The HTTP server: probes and metrics."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from octavo_common.errors import FatalError
from octavo_scheduler.api.access import Door, Keys
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.engine import Engine
from octavo_scheduler.errors import RequestError


def make_app(engine: Engine, keys: Keys) -> FastAPI:
    # Every route is async, since the engine may be touched only from the event loop.
    app = FastAPI(openapi_url=None)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"alive": True})

    @app.get("/ready")
    async def ready() -> Response:
        return JSONResponse({"ready": engine.is_ready}, 200 if engine.is_ready else 503)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        try:
            keys.check(Door.ADMIN, request.headers.get("authorization", ""))
        except RequestError as error:
            body = {"error": {"message": str(error), "code": error.reason.name}}
            return JSONResponse(body, 401, {"WWW-Authenticate": "Bearer"})
        return Response(generate_latest(engine.telemetry.registry), media_type=CONTENT_TYPE_LATEST)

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
        self.address = config.address(self._socket.getsockname()[1])

    def start(self, engine: Engine, keys: Keys) -> None:
        settings = uvicorn.Config(
            make_app(engine, keys),
            ssl_certfile=self._config.ssl_certfile,
            ssl_keyfile=self._config.ssl_keyfile,
            lifespan="off",
            log_config=None,
            log_level="error",
            timeout_graceful_shutdown=1,
        )
        self._server = _Uvicorn(settings)
        self._serving = asyncio.create_task(self._server.serve([self._socket]))

    async def stop(self) -> None:
        self._server.should_exit = True
        await self._serving
