"""Joins the pure core to the world: requests come in, steps go out, and tokens reach answers."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import structlog

from octavo_common.protos.worker_pb2 import Assignment, StepResult
from octavo_scheduler.answer import Answer
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.core.planner import Limits
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.fleet.fleet import Fleet, Worker
from octavo_scheduler.fleet.router import Router
from octavo_scheduler.model import ServedModel
from octavo_scheduler.request import Request

log = structlog.get_logger()


class Engine:
    def __init__(
        self,
        config: SchedulerConfig,
        model: ServedModel,
        router: Router,
        report_health: Callable[[bool], None],
    ) -> None:
        self.model, self._config, self._report_health = model, config, report_health
        self.core = Scheduler()
        assignment = Assignment(
            model=model.spec,
            block_size=config.block_size,
            required_len=config.max_model_len or 0,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens or 0,
        )
        self.fleet = Fleet(router, assignment, config.step_timeout, self)
        self.max_model_len = model.spec.max_len
        self.answers: dict[str, Answer] = {}
        self._unplaced: dict[str, Answer] = {}  # came while no worker could say what fits
        self._deadlines: dict[str, asyncio.TimerHandle] = {}  # of those that wait for a worker
        self._dispatch_is_due = self._is_closed = False

    @asynccontextmanager
    async def submit(self, request: Request, arrival: float) -> AsyncIterator[Answer]:
        """Runs the request while the block lasts. Leaving it early cancels the request."""
        answer = self.answers[request.key] = Answer(request, self.model, arrival)
        try:
            if self._is_closed:
                answer.fail(_shutting_down())
            elif self.core.planners:
                self._enqueue(answer)
            else:
                self._unplaced[request.key] = answer
                self._start_deadline(request.key)
            yield answer
        finally:
            self._withdraw(request.key)
            del self.answers[request.key]
            _log_end(answer)

    def close(self) -> None:
        self._is_closed = True
        self._report_health(False)
        for key in self.answers:
            self._fail(key, _shutting_down())

    @property
    def num_waiting(self) -> int:
        return len(self.core.queue) + len(self._unplaced)

    def worker_joined(self, worker: Worker) -> None:
        limits = Limits(
            num_blocks=worker.ready.num_blocks,
            block_size=self._config.block_size,
            max_num_seqs=self._config.max_num_seqs,
            max_num_batched_tokens=worker.ready.max_num_batched_tokens,
            steps_in_flight=self._config.steps_in_flight,
        )
        self.core.add_worker(worker.id, limits)
        self._fleet_changed()

    def worker_left(self, worker: Worker) -> None:
        self.core.remove_worker(worker.id)
        self._fleet_changed()

    def step_finished(self, worker: Worker, result: StepResult) -> None:
        for token in self.core.apply(worker.id, result):
            answer = self.answers[token.key]
            answer.add(token)
            if answer.finish:  # a stop string, which the core cannot see
                self.core.cancel(token.key)
        self._dispatch()

    def _fleet_changed(self) -> None:
        if self.core.planners:
            # The smallest pool sets the limit, so that any worker can take over any request.
            lengths = [planner.limits.max_len for planner in self.core.planners.values()]
            if (fitted := min(self.model.spec.max_len, *lengths)) != self.max_model_len:
                log.info("context length fitted to the KV cache", max_model_len=fitted)
                self.max_model_len = fitted
            unplaced, self._unplaced = self._unplaced, {}
            for answer in unplaced.values():
                self._enqueue(answer)
        stranded = self.core.stranded() | self._unplaced.keys()
        for key in self._deadlines.keys() - stranded:
            self._deadlines.pop(key).cancel()
        for key in stranded - self._deadlines.keys():
            self._start_deadline(key)
        self._report_health(bool(self.core.planners) and not self._is_closed)
        self._dispatch_soon()

    def _enqueue(self, answer: Answer) -> None:
        try:
            request = answer.request.fitted_to(self.max_model_len)
        except RequestError as error:
            answer.fail(error)
        else:
            self.core.add(request.key, request.prompt, request.params)
            self._dispatch_soon()

    def _start_deadline(self, key: str) -> None:
        wait = self._config.worker_wait
        error = RequestError(Reason.NO_WORKERS, f"no worker came for the request in {wait:g} s")
        self._deadlines[key] = asyncio.get_running_loop().call_later(wait, self._fail, key, error)

    def _fail(self, key: str, error: RequestError) -> None:
        self._withdraw(key)
        self.answers[key].fail(error)

    def _withdraw(self, key: str) -> None:
        self.core.cancel(key)
        self._unplaced.pop(key, None)
        if deadline := self._deadlines.pop(key, None):
            deadline.cancel()
        self._dispatch_soon()  # its blocks, or its place in the queue, may let another start

    def _dispatch_soon(self) -> None:
        """Lets the rest of a burst join the same step."""
        if not self._dispatch_is_due:
            self._dispatch_is_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        for worker_id, step in self.core.plan():
            worker = self.fleet.workers[worker_id]
            self.fleet.send_step(worker, step)
            for key in step.admitted:
                self.answers[key].note_running(worker.ready.fingerprint)


def _shutting_down() -> RequestError:
    return RequestError(Reason.SHUTTING_DOWN, "the server is shutting down")


def _log_end(answer: Answer) -> None:
    end = answer.error.reason if answer.error else answer.finish
    log.info(
        "request ended",
        id=answer.request.key,
        correlation_id=answer.request.correlation_id,
        outcome=end.name.lower() if end else "cancelled",
        prompt_tokens=len(answer.request.prompt),
        completion_tokens=answer.num_tokens,
        **{f"{name}_seconds": round(seconds, 4) for name, seconds in answer.timings.items()},
    )
