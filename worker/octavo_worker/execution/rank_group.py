"""A worker's ranks. The first is this process; it starts the others and repeats its orders to them.

They live and die together, so the scheduler sees one worker.
"""

import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing import connection

import structlog
import torch
from torch import distributed

from octavo_common import logs
from octavo_common.errors import FatalError
from octavo_common.protos import worker_pb2 as pb
from octavo_worker.config import WorkerConfig
from octavo_worker.execution.rank import Rank
from octavo_worker.execution.runner import StartedStep
from octavo_worker.execution.shard import Shard
from octavo_worker.loading import devices

log = structlog.get_logger()

_SET_PARENT_DEATH_SIGNAL = 1


class RankGroup:
    def __init__(self, own: Rank, others: Sequence[Callable[[bytes], None]]) -> None:
        self._own, self._others = own, others

    def prepare(self, message: pb.ToWorker) -> pb.Ready:
        self._repeat(message)
        return self._own.prepare(message.assignment)

    def start(self, message: pb.ToWorker) -> StartedStep:
        self._repeat(message)
        return self._own.start(message.step)

    def _repeat(self, message: pb.ToWorker) -> None:
        for send in self._others:
            send(message.SerializeToString())


@contextmanager
def start(config: WorkerConfig) -> Iterator[RankGroup]:
    first, *others = devices.choose(config)
    if not others:
        yield RankGroup(Rank(config, first, Shard()), [])
        return
    spawn, processes, senders = multiprocessing.get_context("spawn"), [], []
    closing = threading.Event()
    with tempfile.TemporaryDirectory(prefix="octavo-ranks-") as folder:
        try:
            for rank, device in enumerate(others, 1):
                receiver, sender = spawn.Pipe(duplex=False)
                process = spawn.Process(
                    target=_follow, args=(config, device, rank, folder, receiver)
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


def _follow(
    config: WorkerConfig,
    device: torch.device,
    index: int,
    folder: str,
    orders: connection.Connection,
) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)  # the first rank decides when to leave
    logs.configure(f"rank {index}", "warning")
    if sys.platform == "linux":  # unlike the thread below, this also ends a stopped rank
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    parent = multiprocessing.parent_process()
    assert parent
    _exit_with([parent.sentinel], threading.Event())
    rank = _join(config, device, index, folder)
    try:
        while True:
            message = pb.ToWorker.FromString(orders.recv_bytes())
            if message.HasField("assignment"):
                rank.prepare(message.assignment)
            else:
                rank.start(message.step)
    except EOFError:
        pass
    except FatalError as error:
        sys.exit(f"octavo: rank {index}: {error}")


def _join(config: WorkerConfig, device: torch.device, rank: int, folder: str) -> Rank:
    for library in ("GLOO", "NCCL"):  # the ranks share a host, and their link has no secret
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    size = config.tensor_parallel_size
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=f"file://{folder}/meeting",
        rank=rank,
        world_size=size,
    )
    return Rank(config, device, Shard(rank, size, config.deterministic))


def _exit_with(sentinels: list[int], closing: threading.Event) -> None:
    """From a thread, since the main one may be waiting for the dead rank in a collective."""

    def watch() -> None:
        connection.wait(sentinels)
        if not closing.is_set():
            log.error("another rank exited, so this one does too")
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
