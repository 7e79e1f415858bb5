"""The commands that run servers."""

import asyncio
import importlib
import resource
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

import structlog
import typer

from octavo import children, launcher
from octavo.commands import config_file, start_up
from octavo_common import logs, processes
from octavo_common.errors import FatalError, first_line
from octavo_common.options import option
from octavo_common.sockets import DEFAULT_WORKER_ADDRESS, LinkConfig
from octavo_scheduler.config import SchedulerConfig
from octavo_worker.config import WorkerConfig

Supervised = Annotated[bool, typer.Option(hidden=True)]


@dataclass(frozen=True)
class CommonConfig:
    """The options that every server command has."""

    config: Path | None = option(
        None,
        "A YAML file of options, such as `max-model-len: 8K`. Flags and variables win over it.",
        is_eager=True,
        callback=config_file.apply,
    )
    log_level: Literal["debug", "info", "warning", "error"] = option(
        "info", "The lowest level that is logged."
    )


def serve(
    context: typer.Context,
    scheduler: SchedulerConfig,
    worker: WorkerConfig,
    link: LinkConfig,
    common: CommonConfig,
    workers: Annotated[
        int,
        typer.Option(
            "--workers",
            "--data-parallel-size",
            "-dp",
            min=1,
            envvar="OCTAVO_WORKERS",
            help="How many local workers.",
        ),
    ] = 1,
) -> None:
    """Run a scheduler and local workers."""
    logs.configure("launcher", common.log_level)
    start_up.announce(context, scheduler, worker, link, common, workers=workers)
    options = asdict(scheduler) | asdict(worker) | asdict(link) | {"log_level": common.log_level}
    options["max_model_len"] = scheduler.max_model_len or "auto"  # None would yield to its variable
    with (
        suppress(KeyboardInterrupt),
        processes.on_stop_signals(processes.interrupt, processes.interrupt),
        launcher.launch(options, workers) as server,
    ):
        structlog.get_logger().info(
            "ready", grpc=server.address, http=server.status["http"], workers=workers
        )
        server.wait()


def run_scheduler(
    context: typer.Context,
    scheduler: SchedulerConfig,
    link: LinkConfig,
    common: CommonConfig,
    supervised: Supervised = False,
) -> None:
    """Run the scheduler and its front ends. Workers join it."""
    logs.configure("scheduler", common.log_level)
    if not supervised:
        start_up.announce(context, scheduler, link, common)
    with children.tied_to_launcher() if supervised else nullcontext():
        from octavo_scheduler.main import run

        report = children.report_to_launcher if supervised else lambda _: None
        asyncio.run(run(scheduler, link, common.log_level, report))


def run_worker(
    context: typer.Context,
    worker: WorkerConfig,
    link: LinkConfig,
    common: CommonConfig,
    scheduler: Annotated[
        str, typer.Option(envvar="OCTAVO_SCHEDULER", help="The scheduler's --worker-bind address.")
    ] = DEFAULT_WORKER_ADDRESS,
    supervised: Supervised = False,
) -> None:
    """Run one worker. It learns the model from the scheduler."""
    logs.configure("worker", common.log_level)
    if not supervised:
        start_up.announce(context, worker, link, common, scheduler=scheduler)
    with children.tied_to_launcher() if supervised else nullcontext(), suppress(KeyboardInterrupt):
        _import_torch()
        from octavo_worker.main import run

        run(worker, scheduler, link, supervised)


def _import_torch() -> None:
    """A CUDA build maps 3 GB of libraries, and under a lower `ulimit -v` fails obscurely."""
    try:
        importlib.import_module("torch")
    except (ImportError, OSError, MemoryError, ValueError) as error:
        reason = f"cannot load torch ({first_line(error)})"
        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            reason += f": raise `ulimit -v` from {limit >> 20} MiB, or install torch's CPU build"
        raise FatalError(reason) from error
