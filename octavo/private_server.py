"""A server for one process alone, as `octavo.LLM` and commands with no `--address` start it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from octavo import launcher
from octavo.commands import flags
from octavo.commands.serve import CommonConfig
from octavo.start_display import display
from octavo_common.sockets import LinkConfig
from octavo_scheduler.config import SchedulerConfig
from octavo_worker.config import WorkerConfig

CONFIGS = (SchedulerConfig, WorkerConfig, LinkConfig)


def check(options: Mapping[str, object]) -> None:
    """Raises the errors that a child would raise for these options and its environment."""
    flags.check((*CONFIGS, CommonConfig), launcher.environment_for(options))


@contextmanager
def start(options: Mapping[str, object], workers: int = 1) -> Iterator[launcher.LocalServer]:
    """Yields the server once it is ready. A terminal shows its progress until then."""
    heading = f"starting a private server for {options['model']}"
    ready = "Ready. The private server listens on {grpc} (gRPC) and {http} (HTTP)."
    with (
        display.for_children(str(options["log_level"] or "info"), heading, ready=ready) as shown,
        launcher.launch({**options, "start_display": shown.pipe if shown else ""}, workers) as own,
    ):
        if shown:
            shown.end("ready")
        yield own
