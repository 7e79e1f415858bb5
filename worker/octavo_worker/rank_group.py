"""A worker's tensor-parallel ranks: one process for each device.

Rank 0 is the worker's own process. It starts the others, which run this module, and has them repeat
each call that it makes to its `Rank`. If any rank exits they all do, so the scheduler sees one
worker.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import structlog
import torch
from torch import distributed

from octavo_common import children, logs
from octavo_common.errors import FatalError
from octavo_common.processes import follow_parent
from octavo_common.protos import worker_pb2 as pb
from octavo_worker.config import WorkerConfig
from octavo_worker.device.shard import Shard
from octavo_worker.execution.runner import StartedStep
from octavo_worker.rank import Rank
from octavo_worker.startup import devices

log = structlog.get_logger()

Result = TypeVar("Result")

_COMMAND = ["octavo_worker.rank_group"]
_CLOSING_SECONDS = 5.0  # after which the other ranks are killed
# Ranks wait in a collective while the first one hashes the weights, which may outlast NCCL's usual
# 10 minutes. No time-out is needed: the pipes show a dead rank, and the scheduler ends a hung step.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


class RankGroup:
    """Calls the methods of `Rank` on every rank, and returns rank 0's result."""

    def __init__(self, own: Rank, others: Sequence[children.Child] = ()) -> None:
        self.own = own
        self.others = others
        self._is_in_sync = True  # whether rank 0 has finished every call that the others were sent

    def prepare(self, assignment: pb.Assignment) -> pb.Ready:
        return self._call(Rank.prepare, assignment)

    def start(self, step: pb.Step) -> StartedStep:
        return self._call(Rank.start, step)

    def pause(self, step: pb.Step) -> Callable[[], bool]:
        return self._call(Rank.pause, step)

    def resume(self, step: pb.Step) -> StartedStep:
        return self._call(Rank.resume, step)

    def close(self) -> None:
        """Has every rank leave in order, and waits a short while for the other processes to end.

        That is impossible if rank 0 stopped within a call: the others wait for it in a collective.
        """
        if not self._is_in_sync:
            return
        deadline = time.monotonic() + _CLOSING_SECONDS
        for other in self.others:
            other.pipe.stop_sending()
        own = threading.Thread(target=_leave, args=(self.own, bool(self.others)), daemon=True)
        own.start()  # in a thread, since a hung GPU or rank would never let it return
        with suppress(subprocess.TimeoutExpired):
            for wait in (own.join, *(other.wait for other in self.others)):
                wait(max(0, deadline - time.monotonic()))

    def _call(self, method: Callable[[Rank, Any], Result], message: object) -> Result:
        self._is_in_sync = False
        for other in self.others:
            other.pipe.send((method, message))
        result = method(self.own, message)
        self._is_in_sync = True
        return result


@contextmanager
def start(config: WorkerConfig) -> Iterator[RankGroup]:
    """Starts the other ranks, if there are any, and ends them on exit."""
    first, *other_devices = devices.choose(config)
    if not other_devices:
        with closing(RankGroup(Rank(config, first, Shard()))) as ranks:
            yield ranks
        return
    others = []
    is_closing = threading.Event()
    with tempfile.TemporaryFile() as file, ExitStack() as on_exit:
        store = f"/proc/{os.getpid()}/fd/{file.fileno()}"  # nameless, so a kill leaves no file
        try:
            for index, device in enumerate(other_devices, 1):
                other = children.Child(_COMMAND, config, device, index, store)
                on_exit.callback(other.pipe.socket.close)
                on_exit.callback(other.end)
                other.pipe.when_closed(lambda: is_closing.is_set() or _exit_with_other_rank())
                others.append(other)
            ranks = RankGroup(_join(config, first, 0, store), others)
            on_exit.callback(ranks.close)
            yield ranks
        finally:
            is_closing.set()


def _run_other_rank() -> None:
    """The main function of each rank except rank 0."""
    follow_parent()  # unlike `when_closed`, this also ends a stopped process
    pipe, (config, device, index, store) = children.connect()
    logs.configure(f"rank {index}", "warning")
    pipe.when_closed(_exit_with_other_rank)
    rank = _join(config, device, index, store)
    try:
        while True:
            method, message = pipe.receive()
            method(rank, message)
    except EOFError:
        _leave(rank, has_peers=True)
    except FatalError as error:
        sys.exit(f"octavo: rank {index}: {error}")


def _join(config: WorkerConfig, device: torch.device, index: int, store: str) -> Rank:
    """Joins torch's process group. The ranks find each other through the file `store`."""
    for library in ("GLOO", "NCCL"):  # the ranks share a host, and their link has no secret
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    size = config.tensor_parallel_size
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=f"file://{store}",
        rank=index,
        world_size=size,
        timeout=_COLLECTIVE_TIMEOUT,
    )
    return Rank(config, device, Shard(index, size, config.deterministic))


def _leave(rank: Rank, has_peers: bool) -> None:
    """Frees the graphs first: NCCL cannot shut down while a graph holds its work."""
    with suppress(RuntimeError):  # a CUDA fault, which is why the worker is exiting
        rank.release()
        if has_peers:
            distributed.destroy_process_group()


def _exit_with_other_rank() -> NoReturn:
    """Runs in a thread, since the main one may be waiting for the dead rank in a collective."""
    log.error("another rank exited, so this one does too")
    logs.drain()
    os._exit(1)


if __name__ == "__main__":
    _run_other_rank()
