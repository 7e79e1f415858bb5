"""The commands that run servers."""

import importlib
import resource
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import structlog
import typer

from octavo import launcher
from octavo.commands import config_file, start_up
from octavo.start_display import display
from octavo.supervised import tied_to_launcher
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
    options = asdict(scheduler) | asdict(worker) | asdict(link) | {"log_level": common.log_level}
    options["max_model_len"] = scheduler.max_model_len or "auto"  # or its variable would apply
    heading = f"starting {scheduler.model}" + (f" on {workers} workers" if workers > 1 else "")
    ready = f"Ready. {_listening(scheduler)}."
    with (
        suppress(KeyboardInterrupt),
        display.for_this_process("launcher", common.log_level, heading, ready=ready),
        processes.on_stop_signals(processes.interrupt, processes.interrupt),
    ):
        start_up.announce(context, scheduler, worker, link, common, workers=workers)
        with launcher.launch(options, workers) as server:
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
    heading = f"starting a scheduler for {scheduler.model}"
    ending = f"{_listening(scheduler)}. Workers join at {{workers}}."
    with _server_process("scheduler", common, supervised, heading, listening=ending) as report:
        if not supervised:
            start_up.announce(context, scheduler, link, common)
        import uvloop

        from octavo_scheduler.main import run

        uvloop.run(run(scheduler, link, common.log_level, report or (lambda _: None)))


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
    heading = f"starting a worker for the scheduler at {scheduler}"
    ending = "Ready. Serving {model} for that scheduler."
    with (
        _server_process("worker", common, supervised, heading, serving=ending),
        suppress(KeyboardInterrupt),
    ):
        if not supervised:
            start_up.announce(context, worker, link, common, scheduler=scheduler)
        _import_torch()
        from octavo_worker.main import run

        run(worker, scheduler, link, supervised)


def _server_process(
    process: str, common: CommonConfig, supervised: bool, heading: str, **endings: str
) -> AbstractContextManager[Callable[[Any], None] | None]:
    """Sets up the log. Under the launcher, only the launcher draws the start-up display."""
    if not supervised:
        return display.for_this_process(process, common.log_level, heading, **endings)
    logs.configure(process, common.log_level)
    return tied_to_launcher()


def _listening(scheduler: SchedulerConfig) -> str:
    """A format string that says where a server listens."""
    scheme = "https" if scheduler.ssl_certfile else "http"
    return f"Listening on {scheme}://{{http}}, and for gRPC on {{grpc}}"


def _import_torch() -> None:
    """A CUDA build maps 3 GB of libraries, and under a lower `ulimit -v` fails obscurely."""
    try:
        importlib.import_module("torch")
    except (ImportError, OSError, MemoryError, ValueError) as error:
        reason = f"cannot load torch ({first_line(error)})"
        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            reason += f": raise `ulimit -v` from {limit >> 20} MiB, or install torch's CPU build"
        raise FatalError(reason) from error
