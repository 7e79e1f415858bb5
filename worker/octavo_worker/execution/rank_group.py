"""A worker's tensor-parallel ranks: one process for each device.

Rank 0 is the worker's own process. It starts the others, and forwards the scheduler's messages to
them. If any rank exits they all do, so the scheduler sees one worker.
"""

import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing import connection
from typing import assert_never

import structlog
import torch
from torch import distributed

from octavo_common import logs
from octavo_common.errors import FatalError
from octavo_common.processes import follow_parent
from octavo_common.protos import worker_pb2 as pb
from octavo_worker.config import WorkerConfig
from octavo_worker.execution.rank import Rank
from octavo_worker.execution.runner import StartedStep
from octavo_worker.execution.shard import Shard
from octavo_worker.loading import devices

log = structlog.get_logger()


class RankGroup:
    """Runs each assignment and step on every rank, and returns rank 0's result."""

    def __init__(self, own: Rank, others: Sequence[Callable[[bytes], None]]) -> None:
        self._own = own
        self._others = others

    def prepare(self, message: pb.ToWorker) -> pb.Ready:
        self._forward(message)
        return self._own.prepare(message.assignment)

    def start(self, message: pb.ToWorker) -> StartedStep:
        self._forward(message)
        return self._own.start(message.step)

    def _forward(self, message: pb.ToWorker) -> None:
        for send in self._others:
            send(message.SerializeToString())


@contextmanager
def start(config: WorkerConfig) -> Iterator[RankGroup]:
    """Starts the other ranks, if there are any, and kills them on exit."""
    first, *others = devices.choose(config)
    if not others:
        yield RankGroup(Rank(config, first, Shard()), [])
        return
    spawn = multiprocessing.get_context("spawn")
    processes = []
    senders = []
    closing = threading.Event()
    with tempfile.TemporaryDirectory(prefix="octavo-ranks-") as folder:
        try:
            for rank, device in enumerate(others, 1):
                receiver, sender = spawn.Pipe(duplex=False)
                process = spawn.Process(
                    target=_run_other_rank, args=(config, device, rank, folder, receiver)
                )
                process.start()
                processes.append(process)
                senders.append(sender.send_bytes)
            _exit_with([process.sentinel for process in processes], closing)
            yield RankGroup(_join(config, first, 0, folder), senders)
        finally:
            closing.set()
            for process in processes:
                process.kill()


def _run_other_rank(
    config: WorkerConfig,
    device: torch.device,
    index: int,
    folder: str,
    messages: connection.Connection,
) -> None:
    """The main function of each rank but rank 0."""
    follow_parent()  # unlike the thread below, this also ends a stopped rank
    logs.configure(f"rank {index}", "warning")
    parent = multiprocessing.parent_process()
    assert parent
    _exit_with([parent.sentinel], threading.Event())
    rank = _join(config, device, index, folder)
    try:
        while True:
            message = pb.ToWorker.FromString(messages.recv_bytes())
            match kind := message.WhichOneof("kind"):
                case "assignment":
                    rank.prepare(message.assignment)
                case "step":
                    rank.start(message.step)
                case "dismissal" | "probe" | "retirement" | None:
                    raise AssertionError(f"rank 0 forwarded a {kind}")
                case _:
                    assert_never(kind)
    except EOFError:
        pass
    except FatalError as error:
        sys.exit(f"octavo: rank {index}: {error}")


def _join(config: WorkerConfig, device: torch.device, rank: int, folder: str) -> Rank:
    """Joins torch's process group. The ranks find each other through a file in `folder`."""
    for library in ("GLOO", "NCCL"):  # the ranks share a host, and their link has no secret
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    size = config.tensor_parallel_size
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=f"file://{folder}/rendezvous",
        rank=rank,
        world_size=size,
    )
    return Rank(config, device, Shard(rank, size, config.deterministic))


def _exit_with(sentinels: list[int], closing: threading.Event) -> None:
    """Exits as soon as any of those processes does, unless `closing` is set.

    A thread watches, since the main one may be waiting for the dead rank in a collective.
    """

    def watch() -> None:
        connection.wait(sentinels)
        if not closing.is_set():
            log.error("another rank exited, so this one does too")
            logs.drain()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
