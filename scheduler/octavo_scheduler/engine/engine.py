"""Joins the pure core to the world: requests come in, steps go out, and tokens reach answers."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from octavo_common.protos.worker_pb2 import StepResult
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.engine.context_length import ContextLength
from octavo_scheduler.engine.fleet import handshake
from octavo_scheduler.engine.fleet.fleet import Fleet, Worker
from octavo_scheduler.engine.fleet.router import Router
from octavo_scheduler.engine.metrics import Metrics
from octavo_scheduler.engine.timers import Timers
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.frontend.model import ServedModel
from octavo_scheduler.frontend.output.answer import Answer
from octavo_scheduler.frontend.output.message_budget import MessageBudget
from octavo_scheduler.outputs import PromptLogprobs, Token
from octavo_scheduler.request import Request


class Engine:
    def __init__(self, config: SchedulerConfig, model: ServedModel, router: Router) -> None:
        self.config, self.model = config, model
        self.core = Scheduler(config.max_queue, config.priority_aging)
        self.fleet = Fleet(router, handshake.assignment(config, model), self)
        self.context_length = ContextLength(model.spec.max_len)
        self.metrics = Metrics(model.name, self.core)
        self.watchers: list[Callable[[], None]] = []  # told when the fleet or readiness changes
        self._answers: dict[str, Answer] = {}
        self._messages = MessageBudget()
        self._unfitted: set[str] = set()  # came while no worker could say what fits
        self._stranded = Timers(config.worker_wait, self._give_up_waiting)
        self._draining = Timers(config.shutdown_timeout, self._retire)
        self._dispatch_is_due = self._is_closing = False
        self._nothing_to_finish = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        return self.context_length.has_workers and not self._is_closing

    @asynccontextmanager
    async def submit(self, request: Request, arrival: float) -> AsyncIterator[Answer]:
        """Runs the request while the block lasts. Leaving it early cancels the request."""
        answer = self._answers[request.key] = Answer(request, self.model, arrival, self._messages)
        try:
            if self._is_closing:
                answer.fail(_shutting_down())
            else:
                self._enqueue(answer)
            yield answer
        finally:
            self._withdraw(request.key)
            del self._answers[request.key]
            self.metrics.request_ended(answer)

    async def finish(self) -> None:
        """Refuses new requests, and lets the others run for a while. It may be cancelled."""
        self._is_closing = True
        self._fleet_changed()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._nothing_to_finish.wait(), self.config.shutdown_timeout)
        finally:
            for key in self._answers:
                self._fail(key, _shutting_down())

    def drain(self, worker: Worker) -> None:
        """It leaves as soon as others can take its requests, and until then runs them itself."""
        if worker.is_ready:
            self.core.drain_worker(worker.id)
            self._draining.add(worker.id)
            self._fleet_changed()
        else:
            self.fleet.retire(worker)

    def worker_joined(self, worker: Worker) -> None:
        self.core.add_worker(worker.id, handshake.limits(self.config, worker.ready))
        self._fleet_changed()

    def worker_left(self, worker: Worker, crashed: bool) -> None:
        self._draining.discard(worker.id)
        for failure in self.core.remove_worker(worker.id, crashed=crashed):
            message = "workers keep crashing on this request, even when it runs alone"
            self._fail(failure.request_id, RequestError(Reason.CRASHES_WORKERS, message))
        self._fleet_changed()

    def worker_stalled(self, worker: Worker) -> None:
        self.core.note_stall(worker.id)
        self._dispatch_soon()

    def step_finished(self, worker: Worker, result: StepResult) -> None:
        now = time.monotonic()
        for event in self.core.apply(worker.id, result).outputs:
            answer = self._answers[event.request_id]
            if isinstance(event, Token):
                self.metrics.token_made(answer, event, now)
                if answer.add(event) and not event.finish:  # a stop string
                    self.core.stop_choice(event.request_id, event.choice)
            elif isinstance(event, PromptLogprobs):
                answer.add_prompt_logprobs(event.entries)
            else:
                message = (
                    "the logits are not finite; a wider --dtype or --kv-cache-dtype may cure it"
                )
                self._fail(event.request_id, RequestError(Reason.NON_FINITE_LOGITS, message))
        self._dispatch_soon()

    def _fleet_changed(self) -> None:
        self.context_length.update(
            [p.limits for p in self.core.planners.values() if not p.is_draining]
        )
        if self.context_length.has_workers:
            for key in list(self._unfitted):
                self._withdraw(key)
                self._enqueue(self._answers[key])
        self._stranded.set_to(self.core.stranded())
        for watcher in self.watchers:
            watcher()
        self._dispatch_soon()

    def _enqueue(self, answer: Answer) -> None:
        request = answer.request
        if not self.context_length.has_workers:
            self._unfitted.add(request.key)
            self._stranded.add(request.key)
        else:
            try:
                request = self.context_length.fit(request)
            except RequestError as error:
                answer.fail(error)
                return
        self.core.add(request.key, request.prompt, request.params, answer.arrival)
        for shed in self.core.shed([request.key]):
            message = f"{self.config.max_queue} requests of this priority or better are waiting"
            self._fail(shed, RequestError(Reason.QUEUE_FULL, message))
        self._dispatch_soon()

    def _give_up_waiting(self, key: str) -> None:
        message = f"no worker came for the request in {self.config.worker_wait:g} s"
        self._fail(key, RequestError(Reason.NO_WORKERS, message))

    def _retire(self, worker_id: str) -> None:
        self.fleet.retire(self.fleet.workers[worker_id])

    def _fail(self, key: str, error: RequestError) -> None:
        self._withdraw(key)
        self._answers[key].fail(error)

    def _withdraw(self, key: str) -> None:
        self.core.cancel(key)
        self._unfitted.discard(key)
        self._stranded.discard(key)
        self._dispatch_soon()  # its blocks, or its place in the queue, may let another start

    def _dispatch_soon(self) -> None:
        """Lets the rest of a burst join the same step."""
        if not self._dispatch_is_due:
            self._dispatch_is_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        for worker_id in self.core.drained():
            self._retire(worker_id)
        for worker_id, step in self.core.plan():
            worker = self.fleet.workers[worker_id]
            self.fleet.send_step(worker, step)
            for key, cached_tokens in step.admitted.items():
                self._answers[key].note_running(worker.ready.fingerprint, cached_tokens)
        if self._is_closing and not (self._answers and self.core.planners):
            self._nothing_to_finish.set()


def _shutting_down() -> RequestError:
    return RequestError(Reason.SHUTTING_DOWN, "the server is shutting down")
