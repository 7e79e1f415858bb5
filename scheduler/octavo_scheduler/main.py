"""The scheduler process, from its first socket to its last."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import closing, suppress

import structlog

from octavo_common.sockets import DEFAULT_WORKER_ADDRESS
from octavo_scheduler import model
from octavo_scheduler.api.grpc_server import GrpcServer
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.engine import Engine
from octavo_scheduler.fleet.router import Router

log = structlog.get_logger()


async def run(config: SchedulerConfig, on_listening: Callable[[str, str], None]) -> None:
    """Serves until SIGINT or SIGTERM. `on_listening` gets the API's and the workers' address."""
    server = GrpcServer(config.host, config.grpc_port)
    with closing(Router(config.worker_bind or DEFAULT_WORKER_ADDRESS)) as router:
        engine = Engine(config, model.load(config), router, server.report_health)
        await server.start(engine)
        fleet = asyncio.create_task(engine.fleet.run())
        for stop in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(stop, fleet.cancel)
        log.info("listening", model=engine.model.name, grpc=server.address, workers=router.address)
        on_listening(server.address, router.address)
        try:
            with suppress(asyncio.CancelledError):
                await fleet
        finally:
            engine.close()
            await server.stop()
