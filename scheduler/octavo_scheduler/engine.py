"""Joins the pure core to the world: requests come in, steps go out, and tokens reach answers."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import structlog

from octavo_common.protos.worker_pb2 import Assignment, StepResult
from octavo_scheduler.answer import Answer
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.core.events import Failure, PromptLogprobs
from octavo_scheduler.core.limits import Limits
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
        self.model, self.config, self._report_health = model, config, report_health
        self.core = Scheduler(config.max_queue, config.priority_aging)
        assignment = Assignment(
            model=model.spec,
            block_size=config.block_size,
            required_len=config.max_model_len or 0,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens or 0,
            swapping=config.preemption_mode == "swap",
        )
        self.fleet = Fleet(router, assignment, config.step_timeout, self)
        self.max_model_len = model.spec.max_len
        self.answers: dict[str, Answer] = {}
        self._unfitted: set[str] = set()  # came while no worker could say what fits
        self._deadlines: dict[str, asyncio.TimerHandle] = {}  # of those that wait for a worker
        self._dispatch_is_due = self._is_closed = False

    @asynccontextmanager
    async def submit(self, request: Request, arrival: float) -> AsyncIterator[Answer]:
        """Runs the request while the block lasts. Leaving it early cancels the request."""
        answer = self.answers[request.key] = Answer(request, self.model, arrival)
        try:
            if self._is_closed:
                answer.fail(_shutting_down())
            else:
                self._enqueue(answer)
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

    def worker_joined(self, worker: Worker) -> None:
        limits = Limits(
            num_blocks=worker.ready.num_blocks,
            block_size=self.config.block_size,
            max_num_seqs=self.config.max_num_seqs,
            max_num_batched_tokens=worker.ready.max_num_batched_tokens,
            steps_in_flight=self.config.steps_in_flight,
            num_swap_blocks=worker.ready.num_swap_blocks,
            prefix_caching=self.config.enable_prefix_caching,
            waiting_served_ratio=self.config.waiting_served_ratio,
            max_waiting_steps=self.config.max_waiting_steps,
        )
        self.core.add_worker(worker.id, limits)
        self._fleet_changed()

    def worker_left(self, worker: Worker) -> None:
        self.core.remove_worker(worker.id)
        self._fleet_changed()

    def step_finished(self, worker: Worker, result: StepResult) -> None:
        for event in self.core.apply(worker.id, result):
            answer = self.answers[event.key]
            if isinstance(event, PromptLogprobs):
                answer.add_prompt_logprobs(event.entries)
            elif isinstance(event, Failure):
                message = "the model's logits are not finite; --kv-cache-dtype float32 may cure it"
                answer.fail(RequestError(Reason.NON_FINITE_LOGITS, message))
            else:
                answer.add(event)
                if answer.choices[event.choice].finish and not event.finish:  # a stop string
                    self.core.stop_choice(event.key, event.choice)
        self._dispatch()

    def _fleet_changed(self) -> None:
        if self.core.planners:
            # The smallest pool sets the limit, so that any worker can take over any request.
            lengths = [planner.limits.max_len() for planner in self.core.planners.values()]
            if (fitted := min(self.model.spec.max_len, *lengths)) != self.max_model_len:
                log.info("context length fitted to the KV cache", max_model_len=fitted)
                self.max_model_len = fitted
            for key in list(self._unfitted):
                self._withdraw(key)
                self._enqueue(self.answers[key])
        stranded = self.core.stranded()
        for key in self._deadlines.keys() - stranded:
            self._deadlines.pop(key).cancel()
        for key in stranded - self._deadlines.keys():
            self._start_deadline(key)
        self._report_health(bool(self.core.planners) and not self._is_closed)
        self._dispatch_soon()

    def _enqueue(self, answer: Answer) -> None:
        request = answer.request
        if not self.core.planners:
            self._unfitted.add(request.key)
            self._start_deadline(request.key)
        else:
            try:
                request = self._fitted(request)
            except RequestError as error:
                answer.fail(error)
                return
        if shed := self.core.add(request.key, request.prompt, request.params, answer.arrival):
            message = f"{self.config.max_queue} requests of this priority or better are waiting"
            self._fail(shed, RequestError(Reason.QUEUE_FULL, message))
        self._dispatch_soon()

    def _fitted(self, request: Request) -> Request:
        width, planners = request.params.width, self.core.planners.values()
        longest = max(planner.limits.max_len(width, len(request.prompt)) for planner in planners)
        holder = f"for each of {width} sequences the largest KV cache holds"
        return request.fitted_to(self.max_model_len).fitted_to(longest, holder)

    def _start_deadline(self, key: str) -> None:
        wait = self.config.worker_wait
        error = RequestError(Reason.NO_WORKERS, f"no worker came for the request in {wait:g} s")
        self._deadlines[key] = asyncio.get_running_loop().call_later(wait, self._fail, key, error)

    def _fail(self, key: str, error: RequestError) -> None:
        self._withdraw(key)
        self.answers[key].fail(error)

    def _withdraw(self, key: str) -> None:
        self.core.cancel(key)
        self._unfitted.discard(key)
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
            for key, cached_tokens in step.admitted.items():
                self.answers[key].note_running(worker.ready.fingerprint, cached_tokens)


def _shutting_down() -> RequestError:
    return RequestError(Reason.SHUTTING_DOWN, "the server is shutting down")


def _log_end(answer: Answer) -> None:
    usage, outcome = answer.usage, "complete" if answer.is_complete else "cancelled"
    log.info(
        "request ended",
        id=answer.request.key,
        correlation_id=answer.request.correlation_id,
        outcome=answer.error.reason.name.lower() if answer.error else outcome,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.cached_tokens,
        completion_tokens=usage.completion_tokens,
        **{f"{name}_seconds": round(seconds, 4) for name, seconds in answer.timings.items()},
    )
