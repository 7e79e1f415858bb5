"""The worker's loop: join the scheduler, load its model, and run its steps."""

import os
import socket
from contextlib import closing
from typing import NoReturn

import structlog

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Hello, ToScheduler
from octavo_worker import loading
from octavo_worker.config import WorkerConfig
from octavo_worker.link import Link, LinkLostError

log = structlog.get_logger()


def run(config: WorkerConfig, scheduler: str) -> NoReturn:
    hello = Hello(
        protocol_version=wire.PROTOCOL_VERSION, host=socket.gethostname(), pid=os.getpid()
    )
    loaded = None
    while True:
        with closing(Link(scheduler)) as link:
            log.info("waiting for the scheduler", address=scheduler)
            try:
                link.send(ToScheduler(hello=hello))
                assignment = link.receive().assignment
                if loaded is None or loaded.assignment != assignment:
                    loaded = None  # frees the old model first
                    loaded = loading.load(config, assignment)
                link.send(ToScheduler(ready=loaded.ready))
                while True:
                    link.send(ToScheduler(result=loaded.runner.run(link.receive().step)))
            except LinkLostError as error:
                log.warning("lost the scheduler", reason=str(error))
