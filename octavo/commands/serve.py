"""The commands that run servers."""

import asyncio
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from typing import Annotated, Literal

import structlog
import typer

from octavo import children, launcher
from octavo_common import logs
from octavo_common.options import option
from octavo_common.sockets import DEFAULT_WORKER_ADDRESS, LinkConfig
from octavo_scheduler.config import SchedulerConfig
from octavo_worker.config import WorkerConfig

Supervised = Annotated[bool, typer.Option(hidden=True)]


@dataclass(frozen=True)
class LogConfig:
    """The logging options of every server command."""

    log_level: Literal["debug", "info", "warning", "error"] = option(
        "info", "The lowest level that is logged."
    )


def serve(
    scheduler: SchedulerConfig,
    worker: WorkerConfig,
    link: LinkConfig,
    log: LogConfig,
    workers: Annotated[
        int, typer.Option(min=1, envvar="OCTAVO_WORKERS", help="How many local workers.")
    ] = 1,
) -> None:
    """Run a scheduler and local workers."""
    logs.configure("launcher", log.log_level)
    options = asdict(scheduler) | asdict(worker) | asdict(link) | asdict(log)
    with suppress(KeyboardInterrupt), launcher.launch(options, workers) as server:
        structlog.get_logger().info(
            "ready", grpc=server.address, http=server.status["http"], workers=workers
        )
        server.wait()


def run_scheduler(
    scheduler: SchedulerConfig, link: LinkConfig, log: LogConfig, supervised: Supervised = False
) -> None:
    """Run the scheduler and its front ends. Workers join it."""
    logs.configure("scheduler", log.log_level)
    with children.tied_to_launcher() if supervised else nullcontext():
        from octavo_scheduler.main import run

        report = children.report_to_launcher if supervised else lambda _: None
        asyncio.run(run(scheduler, link, log.log_level, report))


def run_worker(
    worker: WorkerConfig,
    link: LinkConfig,
    log: LogConfig,
    scheduler: Annotated[
        str, typer.Option(envvar="OCTAVO_SCHEDULER", help="The scheduler's --worker-bind address.")
    ] = DEFAULT_WORKER_ADDRESS,
    supervised: Supervised = False,
) -> None:
    """Run one worker. It learns the model from the scheduler."""
    logs.configure("worker", log.log_level)
    with children.tied_to_launcher() if supervised else nullcontext(), suppress(KeyboardInterrupt):
        from octavo_worker.main import run

        run(worker, scheduler, link, supervised)
