"""Workers with no model, which speak the real protocol and take a set time for a step."""

import os
import random
import select
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import NoReturn

import numpy as np
import zmq
from numpy.typing import NDArray

from benchmarks import processes
from octavo_common import sockets, wire
from octavo_common.protos import worker_pb2 as pb

NUM_BLOCKS = 1 << 18
_TOKENS = np.random.default_rng(0).integers(1000, 30000, 1 << 16, np.int32).tobytes()


def answer(step: pb.Step) -> pb.StepResult:
    """Arbitrary tokens for a step that wants no logprobs."""
    start = step.id * 101 % (1 << 15)
    count = len(step.samples) // wire.SAMPLE.itemsize
    return pb.StepResult(id=step.id, token_ids=_TOKENS[4 * start : 4 * (start + count)])


@contextmanager
def workers(
    address: str,
    count: int,
    step_seconds: float,
    num_blocks: int,
    python: Path | None = None,
    link_seconds: float = 0,
) -> Iterator[None]:
    """`count` simulated workers in one process. Another commit's `python` speaks its protocol."""
    # At the end of the path, this checkout supplies `benchmarks` and nothing else.
    code = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r}); "
    arguments = address, count, step_seconds, num_blocks, link_seconds
    code += f"from {__name__} import serve; serve{arguments}"
    with subprocess.Popen([python or sys.executable, "-P", "-c", code]) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def fleet(
    count: int,
    step_seconds: float,
    num_blocks: int = NUM_BLOCKS,
    python: Path | None = None,
    link_seconds: float = 0,
    **options: object,
) -> Iterator[processes.Process]:
    """A real scheduler, once `count` simulated workers have joined it."""
    options["worker_bind"] = "tcp://127.0.0.1:*"
    with processes.octavo("scheduler", python=python, **options) as server:
        address = server.events("listening")[0]["workers"]
        with workers(address, count, step_seconds, num_blocks, python, link_seconds):
            server.events("worker joined", count)
            yield server


class Worker:
    """Runs steps one after another on a clock of its own. Each message takes `link_seconds`."""

    def __init__(self, socket: zmq.SyncSocket, step_seconds: float, link_seconds: float) -> None:
        self.socket = socket
        self._step_seconds = step_seconds
        self._link_seconds = link_seconds
        self._steps: deque[tuple[float, pb.Step]] = deque()  # each with the time that it arrives
        self._late_masks: dict[tuple[int, int], tuple[float, bytes]] = {}  # by step and sample
        self._idle_from = 0.0
        self._results: deque[tuple[float, bytes]] = deque()  # each with the time that it arrives

    def run_until(self, now: float) -> float | None:
        """Samples the steps and delivers the results that are due. Returns when more will be."""
        while self._steps and (sampling := self._sampling_time()) <= now:
            self._idle_from = sampling
            self._results.append((sampling + self._link_seconds, self._sample()))
        while self._results and self._results[0][0] <= now:
            self.socket.send(self._results.popleft()[1])
        times = [sampling] if self._steps else []
        return min([*times, *(arrival for arrival, _ in self._results)], default=None)

    def receive(self) -> None:
        message = pb.ToWorker.FromString(b"".join(self.socket.recv_multipart()))
        arrival = time.monotonic() + self._link_seconds
        if (kind := message.WhichOneof("kind")) == "step":
            self._steps.append((arrival, message.step))
        elif kind == "late_masks":
            for sample, mask in _masks(message.late_masks).items():
                self._late_masks[message.late_masks.step_id, sample] = arrival, mask

    def _sample(self) -> bytes:
        _, step = self._steps.popleft()
        result, masks = answer(step), _masks(step)
        for sample in _late_samples(step):
            arrival, mask = self._late_masks.pop((step.id, sample), (0, b""))
            if mask and arrival <= self._idle_from:
                masks[sample] = mask
            else:
                result.skipped_samples += np.int32(sample).tobytes()
        if masks:
            tokens = wire.ints(result.token_ids).copy()
            for sample, mask in masks.items():
                tokens[sample] = random.choice(_allowed_by(mask))
            result.token_ids = tokens.tobytes()
        return pb.ToScheduler(result=result).SerializeToString()

    def _sampling_time(self) -> float:
        """When the next step's forward pass ends, plus any wait for its late masks."""
        arrival, step = self._steps[0]
        end = max(self._idle_from, arrival) + self._step_seconds
        if not (late := _late_samples(step)):
            return end
        arrivals = [self._late_masks.get((step.id, each), (np.inf,))[0] for each in late]
        num_missing = sum(each > end for each in arrivals)
        num_samples = len(step.samples) // wire.SAMPLE.itemsize
        patience = wire.mask_wait_seconds(self._step_seconds, num_missing, num_samples)
        return max(end, min(max(arrivals), end + patience))


@lru_cache(256)
def _allowed_by(mask: bytes) -> NDArray[np.intp]:
    return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").view(bool).nonzero()[0]


def _late_samples(step: pb.Step) -> list[int]:
    late = getattr(step, "late_samples", b"")  # an older commit's steps have no such field
    return wire.ints(late).tolist() if late else []


def _masks(message: "pb.Step | pb.LateMasks") -> dict[int, bytes]:
    """Each sample's mask. It is empty if the sample will get none."""
    if not message.masked_samples:
        return {}
    samples, indexes = wire.ints(message.masked_samples).reshape(-1, 2).T.tolist()
    size = len(message.masks) // max(1, max(indexes) + 1)
    masks = [message.masks[i * size : (i + 1) * size] if i >= 0 else b"" for i in indexes]
    return dict(zip(samples, masks, strict=True))


def _join(address: str, index: int, num_blocks: int) -> zmq.SyncSocket:
    socket = zmq.Context.instance().socket(zmq.DEALER)
    if keys := _keys(address):  # an older commit has none on loopback, and no `secure_worker`
        socket.curve_publickey, socket.curve_secretkey = keys.worker
        socket.curve_serverkey = keys.scheduler.public
    socket.connect(address)
    hello = pb.Hello(protocol_version=wire.PROTOCOL_VERSION, pid=os.getpid() + index)
    ready = pb.Ready(
        backend="simulated", num_blocks=num_blocks, max_num_batched_tokens=8192, max_num_seqs=256
    )
    for message in (pb.ToScheduler(hello=hello), pb.ToScheduler(ready=ready)):
        socket.send(message.SerializeToString())
    return socket


@cache
def _keys(address: str) -> sockets.LinkKeys | None:
    return sockets.keys_for(address, sockets.LinkConfig())


def serve(
    address: str, count: int, step_seconds: float, num_blocks: int, link_seconds: float
) -> NoReturn:
    """Joins as `count` workers."""
    poller = zmq.Poller()
    by_socket = {}
    for index in range(count):
        socket = _join(address, index, num_blocks)
        by_socket[socket] = Worker(socket, step_seconds, link_seconds)
        poller.register(socket, zmq.POLLIN)
    due: dict[Worker, float] = {}
    while True:
        wait = min(due.values()) - time.monotonic() if due else 1
        wait_ms = max(0, round(1000 * wait))
        if link_seconds:  # ZeroMQ's timer counts whole milliseconds, which is too coarse here
            if not poller.poll(0):
                select.select(list(by_socket), [], [], max(0, wait))
            wait_ms = 0
        changed = [by_socket[socket] for socket, _ in poller.poll(wait_ms)]
        for worker in changed:
            worker.receive()
        now = time.monotonic() + (0 if link_seconds else 0.0005)
        for worker in changed + [each for each, when in due.items() if when <= now]:
            if when := worker.run_until(now):
                due[worker] = when
            else:
                due.pop(worker, None)
