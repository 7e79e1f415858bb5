"""The workers' connections: lets workers join, carries their steps, and notices their loss."""

import asyncio
import enum
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol, assert_never

import structlog

from octavo_common import wire
from octavo_common.protos import worker_pb2 as pb
from octavo_scheduler.core.step.step import Step
from octavo_scheduler.engine.fleet.router import Router
from octavo_scheduler.engine.fleet.weights import ExpectedWeights, weights_id

log = structlog.get_logger()

_PROBE_SECONDS = 0.5
_STALL_SECONDS = 2


class Departure(enum.Enum):
    """Why a worker has left."""

    RETIRED = enum.auto()  # it was drained
    DISCONNECTED = enum.auto()  # it crashed, was stopped, or lost its link
    DISMISSED = enum.auto()  # its step timed out, it failed, or it broke the protocol


@dataclass
class Worker:
    """One connection of a worker. A worker that connects again gets a new id."""

    id: str
    peer: bytes  # ZeroMQ's name for the connection
    hello: pb.Hello
    ready: pb.Ready = field(default_factory=pb.Ready)  # empty while it loads
    unanswered: deque[Step] = field(default_factory=deque)
    step_started: float = 0.0

    @property
    def is_ready(self) -> bool:
        return self.ready.num_blocks > 0


class Listener(Protocol):
    """What the fleet tells the engine. A worker has joined once it has loaded the model."""

    def worker_joined(self, worker: Worker) -> None: ...
    def worker_left(self, worker: Worker, departure: Departure) -> None: ...
    def worker_stalled(self, worker: Worker) -> None: ...
    def worker_draining(self, worker: Worker) -> None: ...
    def step_finished(self, worker: Worker, result: pb.StepResult) -> None: ...


class Fleet:
    """The scheduler's side of worker.proto. A worker that breaks the protocol is dropped."""

    def __init__(
        self,
        router: Router,
        assignment: pb.Assignment,
        weights: ExpectedWeights,
        drained_processes: Iterable[str],
        listener: Listener,
    ) -> None:
        self._router = router
        self._assignment = assignment
        self._vocab_size = assignment.model.vocab_size
        self._listener = listener
        self.workers: dict[str, Worker] = {}
        self._by_peer: dict[bytes, Worker] = {}
        self._former_peers: deque[bytes] = deque(maxlen=256)  # whose late messages are expected
        self._numbers = count(1)
        self._weights = weights
        self._drained_processes: deque[str] = deque(drained_processes, maxlen=4096)
        router.start(self._receive)
        self._check_all()

    @property
    def weights_id(self) -> str:
        """The id of the ready workers' weights, as replies give it. Empty with no such worker."""
        ready = next((each.ready for each in self.workers.values() if each.is_ready), None)
        return weights_id(ready.weights_digest, self._assignment.model) if ready else ""

    def close(self) -> None:
        self._next_check.cancel()

    def send_step(self, worker: Worker, step: Step) -> None:
        if not worker.unanswered:
            worker.step_started = time.monotonic()
        worker.unanswered.append(step)
        self._send_work(worker, step.message())

    def send_masks(self, worker: Worker, masks: pb.LateMasks) -> None:
        self._send_work(worker, pb.ToWorker(late_masks=masks))

    def drain(self, worker: Worker) -> None:
        """Makes the worker leave, even if it loses its link first and then joins again."""
        if worker.hello.process_id and worker.hello.process_id not in self._drained_processes:
            self._drained_processes.append(worker.hello.process_id)
        if worker.is_ready:
            self._listener.worker_draining(worker)
        else:
            self.retire(worker)

    def retire(self, worker: Worker) -> None:
        """Tells a drained worker to exit."""
        log.info("worker drained", worker=worker.id)
        self._remove(worker, pb.ToWorker(retirement=pb.Retirement()), Departure.RETIRED)

    def _send_work(self, worker: Worker, message: pb.ToWorker) -> None:
        if not self._router.send(worker.peer, message):
            # The drop comes later, because the caller may have more to send to this worker.
            asyncio.get_running_loop().call_soon(self._drop_disconnected, worker)

    def _receive(self, peer: bytes, message: pb.ToScheduler) -> None:
        kind = message.WhichOneof("kind")
        if not (worker := self._by_peer.get(peer)):
            if kind == "hello":
                self._greet(peer, message.hello)
            elif peer not in self._former_peers:
                log.warning("dropped a message from a peer that has not joined", kind=kind)
            return
        match kind:
            case "result":
                self._finish_step(worker, message.result)
            case "ready":
                self._admit(worker, message.ready)
            case "leave":
                self.drain(worker)
            case "fatal":
                self._drop(worker, f"it failed: {message.fatal.reason[:1000]}", may_rejoin=False)
            case "hello" | None:
                self._drop_for_breach(worker, kind or "empty message")
            case _:
                assert_never(kind)

    def _check_all(self) -> None:
        for worker in list(self.workers.values()):
            self._check(worker)
        self._next_check = asyncio.get_running_loop().call_later(_PROBE_SECONDS, self._check_all)

    def _check(self, worker: Worker) -> None:
        """Drops the worker if its connection has closed, or its step has timed out."""
        step_seconds = time.monotonic() - worker.step_started if worker.unanswered else 0
        timeout = self._assignment.step_timeout
        if not self._router.send(worker.peer, pb.ToWorker(probe=pb.Probe())):
            self._drop_disconnected(worker)
        elif step_seconds > timeout:
            self._drop(worker, f"a step took over {timeout:g} s (--step-timeout)")
        elif step_seconds > _STALL_SECONDS:
            self._listener.worker_stalled(worker)

    def _greet(self, peer: bytes, hello: pb.Hello) -> None:
        # The second part tells this scheduler's workers from those of an earlier one.
        worker = Worker(f"w{next(self._numbers)}-{self._assignment.scheduler_id[:6]}", peer, hello)
        self.workers[worker.id] = self._by_peer[peer] = worker
        if hello.protocol_version != wire.PROTOCOL_VERSION:
            reason = (
                f"the worker speaks protocol version {hello.protocol_version} and the scheduler "
                f"{wire.PROTOCOL_VERSION}: run the same release on both"
            )
            self._drop(worker, reason, may_rejoin=False)
        elif hello.process_id in self._drained_processes:
            self.retire(worker)
        else:
            self._router.send(peer, pb.ToWorker(assignment=self._assignment))

    def _admit(self, worker: Worker, ready: pb.Ready) -> None:
        if worker.id not in self.workers:  # the worker left while the weights were hashed
            return
        if not self._weights.digest.done():
            self._weights.digest.add_done_callback(lambda _: self._admit(worker, ready))
            return
        if worker.is_ready or ready.num_blocks <= 0:
            self._drop_for_breach(worker, "ready")
            return
        present = {each.ready.weights_digest for each in self.workers.values() if each.is_ready}
        if reason := self._weights.objection(ready.weights_digest, present):
            self._drop(worker, reason, may_rejoin=False)
            return
        worker.ready = ready
        log.info(
            "worker joined",
            worker=worker.id,
            host=worker.hello.host,
            pid=worker.hello.pid,
            backend=ready.backend,
            num_blocks=ready.num_blocks // max(1, len(ready.kv_groups)),
            speculation=ready.speculation or "off",
        )
        self._listener.worker_joined(worker)

    def _finish_step(self, worker: Worker, result: pb.StepResult) -> None:
        if worker.unanswered and worker.unanswered[0].is_answered_by(result, self._vocab_size):
            worker.unanswered.popleft()
            worker.step_started = time.monotonic()
            self._listener.step_finished(worker, result)
        else:
            self._drop_for_breach(worker, "result")

    def _drop_for_breach(self, worker: Worker, kind: str) -> None:
        self._drop(worker, f"its {kind} broke the worker protocol", may_rejoin=False)

    def _drop_disconnected(self, worker: Worker) -> None:
        self._drop(worker, "its connection closed", Departure.DISCONNECTED)

    def _drop(
        self,
        worker: Worker,
        reason: str,
        departure: Departure = Departure.DISMISSED,
        *,
        may_rejoin: bool = True,
    ) -> None:
        if worker.id in self.workers:
            log.warning("worker dropped", worker=worker.id, host=worker.hello.host, reason=reason)
            dismissal = pb.Dismissal(reason=reason, may_rejoin=may_rejoin)
            self._remove(worker, pb.ToWorker(dismissal=dismissal), departure)

    def _remove(self, worker: Worker, last_message: pb.ToWorker, departure: Departure) -> None:
        del self.workers[worker.id]
        del self._by_peer[worker.peer]
        self._former_peers.append(worker.peer)
        self._router.send(worker.peer, last_message)
        if worker.is_ready:
            self._listener.worker_left(worker, departure)
