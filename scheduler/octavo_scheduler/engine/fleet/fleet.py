"""Who the workers are: lets them join, carries their steps, and notices when one is lost."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

import structlog

from octavo_common import wire
from octavo_common.protos import worker_pb2 as pb
from octavo_scheduler.core.step import Step
from octavo_scheduler.engine.fleet.router import Router

log = structlog.get_logger()

_PROBE_SECONDS = 0.5
_STALL_SECONDS = 2


@dataclass
class Worker:
    id: str
    peer: bytes
    hello: pb.Hello
    ready: pb.Ready = field(default_factory=pb.Ready)  # empty while it loads
    unanswered: deque[Step] = field(default_factory=deque)
    step_started: float = 0.0

    @property
    def is_ready(self) -> bool:
        return self.ready.num_blocks > 0


class Listener(Protocol):
    def worker_joined(self, worker: Worker) -> None: ...
    def worker_left(self, worker: Worker, crashed: bool) -> None: ...
    def worker_stalled(self, worker: Worker) -> None: ...
    def drain(self, worker: Worker) -> None: ...
    def step_finished(self, worker: Worker, result: pb.StepResult) -> None: ...


class Fleet:
    def __init__(self, router: Router, assignment: pb.Assignment, listener: Listener) -> None:
        self._router, self._assignment, self._listener = router, assignment, listener
        self._step_timeout = assignment.step_timeout
        self.workers: dict[str, Worker] = {}
        self._by_peer: dict[bytes, Worker] = {}
        self._gone: deque[bytes] = deque(maxlen=256)  # whose late results are no news
        self._numbers = count(1)
        self._weights_digest: str | None = None  # the first worker's

    async def run(self) -> None:
        await asyncio.gather(self._receive(), self._watch())

    def send_step(self, worker: Worker, step: Step) -> None:
        if not worker.unanswered:
            worker.step_started = time.monotonic()
        worker.unanswered.append(step)
        if not self._router.send(worker.peer, pb.ToWorker(step=step.message())):
            # Later, so that the caller's other steps still find their workers.
            asyncio.get_running_loop().call_soon(self._drop, worker, "its connection closed")

    def retire(self, worker: Worker) -> None:
        log.info("worker drained", worker=worker.id)
        self._remove(worker, pb.ToWorker(retirement=pb.Retirement()))

    async def _receive(self) -> None:
        while True:
            peer, message = await self._router.receive()
            worker, kind = self._by_peer.get(peer), message.WhichOneof("kind")
            if worker is None and kind == "hello":
                self._greet(peer, message.hello)
            elif worker is None:
                if peer not in self._gone:
                    log.warning("dropped a message from a peer that has not joined", kind=kind)
            elif kind == "leave":
                self._listener.drain(worker)
            elif kind == "ready" and not worker.is_ready and message.ready.num_blocks > 0:
                self._admit(worker, message.ready)
            elif kind == "result" and self._was_expected(worker, message.result):
                worker.unanswered.popleft()
                worker.step_started = time.monotonic()
                self._listener.step_finished(worker, message.result)
            else:
                self._drop(worker, f"its {kind} broke the worker protocol", may_rejoin=False)
            await asyncio.sleep(0)  # a busy socket never blocks, and callers need their turn

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            for worker in list(self.workers.values()):
                step_seconds = time.monotonic() - worker.step_started if worker.unanswered else 0
                if not self._router.send(worker.peer, pb.ToWorker(probe=pb.Probe())):
                    self._drop(worker, "its connection closed")
                elif step_seconds > self._step_timeout:
                    reason = f"a step took over {self._step_timeout:g} s (--step-timeout)"
                    self._drop(worker, reason)
                elif step_seconds > _STALL_SECONDS:
                    self._listener.worker_stalled(worker)

    def _was_expected(self, worker: Worker, result: pb.StepResult) -> bool:
        vocab_size = self._assignment.model.vocab_size
        return bool(worker.unanswered) and worker.unanswered[0].is_answered_by(result, vocab_size)

    def _greet(self, peer: bytes, hello: pb.Hello) -> None:
        worker = Worker(f"w{next(self._numbers)}", peer, hello)
        self.workers[worker.id] = self._by_peer[peer] = worker
        if hello.protocol_version == wire.PROTOCOL_VERSION:
            self._router.send(peer, pb.ToWorker(assignment=self._assignment))
            return
        reason = (
            f"the worker speaks protocol version {hello.protocol_version} and the scheduler "
            f"{wire.PROTOCOL_VERSION}: run the same release on both"
        )
        self._drop(worker, reason, may_rejoin=False)

    def _admit(self, worker: Worker, ready: pb.Ready) -> None:
        self._weights_digest = self._weights_digest or ready.weights_digest
        if ready.weights_digest != self._weights_digest:
            reason = "its weights differ from the first worker's; new ones need a new scheduler"
            self._drop(worker, reason, may_rejoin=False)
            return
        worker.ready = ready
        log.info(
            "worker joined",
            worker=worker.id,
            host=worker.hello.host,
            pid=worker.hello.pid,
            backend=ready.backend,
            num_blocks=ready.num_blocks,
        )
        self._listener.worker_joined(worker)

    def _drop(self, worker: Worker, reason: str, *, may_rejoin: bool = True) -> None:
        if worker.id in self.workers:
            log.warning("worker dropped", worker=worker.id, reason=reason)
            dismissal = pb.Dismissal(reason=reason, may_rejoin=may_rejoin)
            self._remove(worker, pb.ToWorker(dismissal=dismissal))

    def _remove(self, worker: Worker, farewell: pb.ToWorker) -> None:
        del self.workers[worker.id], self._by_peer[worker.peer]
        self._gone.append(worker.peer)
        self._router.send(worker.peer, farewell)
        if worker.is_ready:
            self._listener.worker_left(worker, crashed=farewell.HasField("dismissal"))
