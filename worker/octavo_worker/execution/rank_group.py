"""A worker's tensor-parallel ranks: one process for each device.

Rank 0 is the worker's own process. It starts the others, and forwards the scheduler's messages to
them. If any rank exits they all do, so the scheduler sees one worker.
"""

import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing import connection
from multiprocessing.process import BaseProcess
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

_CLOSING_SECONDS = 5.0  # after which the other ranks are killed


class RankGroup:
    """Runs each assignment and step on every rank, and returns rank 0's result."""

    def __init__(self, own: Rank, others: Sequence[connection.Connection]) -> None:
        self._own = own
        self._others = others
        self._is_in_step = True  # whether rank 0 has done all that the others were sent

    def prepare(self, message: pb.ToWorker) -> pb.Ready:
        self._forward(message)
        ready = self._own.prepare(message.assignment)
        self._is_in_step = True
        return ready

    def start(self, message: pb.ToWorker) -> StartedStep:
        self._forward(message)
        started = self._own.start(message.step)
        self._is_in_step = True
        return started

    def close(self, processes: Sequence[BaseProcess] = ()) -> None:
        """Has every rank leave in order, and waits a short while for their `processes` to end.

        That is impossible if rank 0 stopped part way: the others wait for it in a collective.
        """
        if not self._is_in_step:
            return
        deadline = time.monotonic() + _CLOSING_SECONDS
        for pipe in self._others:
            pipe.close()
        own = threading.Thread(target=_leave, args=(self._own, bool(self._others)), daemon=True)
        own.start()  # in a thread, since a hung GPU or rank would never let it return
        for wait in (own.join, *(process.join for process in processes)):
            wait(max(0, deadline - time.monotonic()))

    def _forward(self, message: pb.ToWorker) -> None:
        self._is_in_step = False
        for pipe in self._others:
            pipe.send_bytes(message.SerializeToString())


@contextmanager
def start(config: WorkerConfig) -> Iterator[RankGroup]:
    """Starts the other ranks, if there are any, and ends them on exit."""
    first, *others = devices.choose(config)
    if not others:
        with closing(RankGroup(Rank(config, first, Shard()), [])) as group:
            yield group
        return
    spawn = multiprocessing.get_context("spawn")
    processes = []
    senders = []
    is_closing = threading.Event()
    with tempfile.TemporaryFile() as file, ExitStack() as on_exit:
        store = f"/proc/{os.getpid()}/fd/{file.fileno()}"  # it has no name for a kill to leave
        try:
            for rank, device in enumerate(others, 1):
                receiver, sender = spawn.Pipe(duplex=False)
                process = spawn.Process(
                    target=_run_other_rank, args=(config, device, rank, store, receiver)
                )
                process.start()
                on_exit.callback(process.kill)
                processes.append(process)
                senders.append(sender)
            _exit_with([process.sentinel for process in processes], is_closing)
            group = RankGroup(_join(config, first, 0, store), senders)
            on_exit.callback(group.close, processes)
            yield group
        finally:
            is_closing.set()


def _run_other_rank(
    config: WorkerConfig,
    device: torch.device,
    index: int,
    store: str,
    messages: connection.Connection,
) -> None:
    """The main function of each rank but rank 0."""
    follow_parent()  # unlike the thread below, this also ends a stopped rank
    logs.configure(f"rank {index}", "warning")
    parent = multiprocessing.parent_process()
    assert parent
    _exit_with([parent.sentinel], threading.Event())
    rank = _join(config, device, index, store)
    try:
        while True:
            message = pb.ToWorker.FromString(messages.recv_bytes())
            match kind := message.WhichOneof("kind"):
                case "assignment":
                    rank.prepare(message.assignment)
                case "step":
                    rank.start(message.step)
                case "dismissal" | "late_masks" | "probe" | "retirement" | None:
                    raise AssertionError(f"rank 0 forwarded a {kind}")
                case _:
                    assert_never(kind)
    except EOFError:
        _leave(rank, has_peers=True)
    except FatalError as error:
        sys.exit(f"octavo: rank {index}: {error}")


def _join(config: WorkerConfig, device: torch.device, rank: int, store: str) -> Rank:
    """Joins torch's process group. The ranks find each other through the file `store`."""
    for library in ("GLOO", "NCCL"):  # the ranks share a host, and their link has no secret
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    size = config.tensor_parallel_size
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=f"file://{store}",
        rank=rank,
        world_size=size,
    )
    return Rank(config, device, Shard(rank, size, config.deterministic))


def _leave(rank: Rank, has_peers: bool) -> None:
    """Frees the graphs first: NCCL cannot shut down while one of them holds its work."""
    with suppress(RuntimeError):  # a CUDA fault, which is why the worker is exiting
        rank.release()
        if has_peers:
            distributed.destroy_process_group()


def _exit_with(sentinels: list[int], is_closing: threading.Event) -> None:
    """Exits as soon as any of those processes does, unless `is_closing` is set.

    A thread watches, since the main one may be waiting for the dead rank in a collective.
    """

    def watch() -> None:
        connection.wait(sentinels)
        if not is_closing.is_set():
            log.error("another rank exited, so this one does too")
            logs.drain()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
