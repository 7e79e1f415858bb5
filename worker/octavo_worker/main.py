"""The worker's loop: join the scheduler, load its model, and run its steps."""

import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import structlog

from octavo_common import sockets, wire
from octavo_common.errors import FatalError
from octavo_common.protos.worker_pb2 import Hello, ToScheduler
from octavo_worker.config import WorkerConfig
from octavo_worker.execution import rank_group
from octavo_worker.execution.step_loop import run_steps
from octavo_worker.link import Link, LinkLostError, RetiredError

log = structlog.get_logger()

_REJOIN_SECONDS = 1


def run(
    config: WorkerConfig, address: str, link_config: sockets.LinkConfig, supervised: bool
) -> None:
    """Serves the scheduler, and joins again whenever the link is lost. Returns once drained."""
    keys = sockets.keys_for(address, link_config)
    if config.ready_file:
        config.ready_file.unlink(missing_ok=True)  # a killed worker leaves its own behind
    with rank_group.start(config) as ranks, suppress(RetiredError):
        log.info("waiting for the scheduler", address=address)
        while True:
            with closing(Link(address, keys)) as link:
                try:
                    _serve(config, link, ranks)
                except LinkLostError as error:
                    if link.is_leaving:
                        break
                    # Under the launcher this is routine: it stops the scheduler first.
                    (log.info if supervised else log.warning)(
                        "lost the scheduler", reason=str(error)
                    )
            time.sleep(_REJOIN_SECONDS)
    log.info("drained")


def _serve(config: WorkerConfig, link: Link, ranks: rank_group.RankGroup) -> None:
    """One connection: Hello, the assignment, Ready, and then steps."""
    hello = Hello(
        protocol_version=wire.PROTOCOL_VERSION, host=socket.gethostname(), pid=os.getpid()
    )
    link.send(ToScheduler(hello=hello))
    message = link.receive()
    ready = ranks.prepare(message)
    with _leaving_on_signal(link), _marked_ready(config.ready_file):
        link.send(ToScheduler(ready=ready))
        run_steps(link, ranks.start, message.assignment.step_timeout)


@contextmanager
def _leaving_on_signal(link: Link) -> Iterator[None]:
    """While the worker serves, a first signal asks to be drained, and a second exits at once.

    While it is not serving, the first signal exits.
    """

    def leave(*_: object) -> None:
        if link.is_leaving:
            raise KeyboardInterrupt
        link.ask_to_leave()

    previous = {stop: signal.signal(stop, leave) for stop in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for stop, handler in previous.items():
            signal.signal(stop, handler)


@contextmanager
def _marked_ready(file: Path | None) -> Iterator[None]:
    """Keeps `--ready-file` in existence."""
    try:
        if file:
            file.touch()
    except OSError as error:
        raise FatalError(f"cannot write --ready-file {file}: {error.strerror}") from error
    try:
        yield
    finally:
        if file:
            file.unlink(missing_ok=True)
