"""The worker's loop: join the scheduler, load its model, and run its steps."""

import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import structlog

from octavo_common import processes, sockets, wire
from octavo_common.errors import FatalError, first_line
from octavo_common.protos.worker_pb2 import Assignment, Hello, ToScheduler
from octavo_worker import rank_group
from octavo_worker.config import WorkerConfig
from octavo_worker.link import Link, LinkLostError, RefusedError, RetiredError
from octavo_worker.step_loop import run_steps
from octavo_worker.step_queue import StepQueue

log = structlog.get_logger()

_REJOIN_SECONDS = 1
_PROCESS_ID = uuid.uuid4().hex  # a pid would repeat from one container to the next


def run(
    config: WorkerConfig, address: str, link_config: sockets.LinkConfig, supervised: bool
) -> None:
    """Serves the scheduler, and joins again whenever the link is lost. Returns once drained."""
    sockets.await_secret_file(link_config)
    keys = sockets.keys_for(address, link_config)
    if config.ready_file:
        config.ready_file.unlink(missing_ok=True)  # a killed worker leaves its own behind
    with rank_group.start(config) as ranks, suppress(RetiredError):
        log.info("waiting for the scheduler", address=address)
        last_reason = None
        while True:
            try:
                with closing(Link(address, keys)) as link:
                    assignment = _greet(link)
                    last_reason = None
                    _serve(config, link, ranks, assignment)
            except LinkLostError as error:
                if str(error) != last_reason:  # so that retries do not repeat the line
                    # Under the launcher this is routine: it stops the scheduler first.
                    report = log.info if supervised else log.warning
                    report("lost the scheduler", reason=(last_reason := str(error)))
            time.sleep(_REJOIN_SECONDS)
    log.info("drained")


def _greet(link: Link) -> Assignment:
    """Says Hello, and waits for the assignment."""
    hello = Hello(
        protocol_version=wire.PROTOCOL_VERSION,
        host=socket.gethostname(),
        pid=os.getpid(),
        process_id=_PROCESS_ID,
    )
    link.send(ToScheduler(hello=hello))
    return link.receive().assignment


def _serve(
    config: WorkerConfig, link: Link, ranks: rank_group.RankGroup, assignment: Assignment
) -> None:
    """Loads the assigned model, says Ready, and then runs steps.

    While the worker serves, a first signal asks to be drained, and a second exits at once. While
    it is not serving, the first signal exits.
    """
    try:
        ready = ranks.prepare(assignment)
        with (
            processes.on_stop_signals(link.ask_to_leave, processes.interrupt),
            _marked_ready(config.ready_file),
        ):
            link.send(ToScheduler(ready=ready))
            log.info("serving", model=assignment.model.source)
            run_steps(link, StepQueue(ranks, assignment.model.vocab_size), assignment.step_timeout)
    except LinkLostError as error:
        if link.is_leaving:
            raise RetiredError from error
        raise
    except (RefusedError, RetiredError):
        raise
    except Exception as error:
        kind = "" if isinstance(error, FatalError) else f"{type(error).__name__}: "
        link.report_fatal(kind + first_line(error))
        raise


@contextmanager
def _marked_ready(file: Path | None) -> Iterator[None]:
    """Creates `--ready-file`, and removes it on exit."""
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
