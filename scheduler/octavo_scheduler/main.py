"""The scheduler process, from its first socket to its last."""

import asyncio
import gc
import signal
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import structlog

from octavo_common import sockets
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.engine.engine import Engine
from octavo_scheduler.engine.fleet.router import Router
from octavo_scheduler.frontend import auth, model
from octavo_scheduler.frontend.grpc.server import GrpcServer
from octavo_scheduler.frontend.http.server import HttpServer
from octavo_scheduler.frontend.validation.validator import Validator

log = structlog.get_logger()

_HEALTH_NEWS_SECONDS = 0.2  # for a balancer to hear that we are not ready, before the port closes


@dataclass(frozen=True)
class Status:
    grpc: str
    http: str
    workers: str  # the address that they join
    backends: dict[int, str]  # of the ready workers, by process id


async def run(
    config: SchedulerConfig, link: sockets.LinkConfig, report: Callable[[Status], None]
) -> None:
    """Serves until SIGINT or SIGTERM, and then finishes its requests, unless a second one comes."""
    keys = auth.Keys(config)
    auth.check_certificate(config)
    grpc_server, http_server = GrpcServer(config, keys), HttpServer(config)
    sockets.create_secret_file(link)
    with closing(Router(config.worker_bind or sockets.DEFAULT_WORKER_ADDRESS, link)) as router:
        engine = Engine(config, model.load(config), router)
        validator = Validator(engine.model, config)
        await grpc_server.start(engine, validator)
        http_server.start(engine, validator, keys)
        gc.freeze()  # or every full collection would walk the tokenizer's libraries
        signals = asyncio.Semaphore(0)
        for stop in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(stop, signals.release)

        addresses = {"grpc": grpc_server.address, "http": http_server.address}
        addresses["workers"] = router.address

        def report_status() -> None:
            ready = [worker for worker in engine.fleet.workers.values() if worker.is_ready]
            report(Status(**addresses, backends={w.hello.pid: w.ready.backend for w in ready}))

        log.info("listening", model=engine.model.name, **addresses)
        engine.watchers.append(report_status)
        report_status()

        async with asyncio.TaskGroup() as tasks:
            fleet = tasks.create_task(engine.fleet.run())
            await signals.acquire()
            log.info("shutting down", timeout_seconds=config.shutdown_timeout)
            ends = [tasks.create_task(engine.finish()), tasks.create_task(signals.acquire())]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            for task in (*ends, fleet):
                task.cancel()
        await asyncio.sleep(_HEALTH_NEWS_SECONDS)
        await asyncio.gather(grpc_server.stop(), http_server.stop())
