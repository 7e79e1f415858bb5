"""A front end's view of the scheduler."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, assert_never

import structlog

from octavo_common import logs
from octavo_common.protos.admin_pb2 import GetStatsResponse
from octavo_scheduler import messages
from octavo_scheduler.channel import Channel
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.model import ServedModel
from octavo_scheduler.frontend.output import unread_limit
from octavo_scheduler.frontend.output.answer import Answer
from octavo_scheduler.frontend.pacer import Pacer
from octavo_scheduler.frontend.request import TextRequest

log = structlog.get_logger()

EngineChannel = Channel[messages.StartUpMessage | messages.ToEngine, messages.ToFrontend]

_CHECK_SECONDS = 0.5
_SILENT_SECONDS = 3  # without a message from the scheduler, after which it is taken to have stopped


class EngineClient:
    """Submits requests to the scheduler, and feeds its outputs to their answers.

    It knows nothing of sockets: it calls `send`, and is given messages through `receive`. Those may
    be delayed by any amount, as long as each direction keeps its order.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        model: ServedModel,
        send: Callable[[messages.ToEngine], None],
        pacer: Pacer,
    ) -> None:
        self.config = config
        self.model = model
        self.pacer = pacer
        self._send = send
        self._status = messages.EngineStatus(is_ready=False, max_model_len=model.spec.max_len)
        self.has_status = asyncio.Event()
        self.watchers: list[Callable[[], None]] = []  # called when `is_ready` may have changed
        self._last_heard = time.monotonic()
        self._answers: dict[str, Answer] = {}
        self._queries: deque[asyncio.Future[Any]] = deque()
        self._shutdown = asyncio.Event()

    @property
    def is_alive(self) -> bool:
        """Whether the scheduler's event loop is running."""
        return time.monotonic() - self._last_heard < _SILENT_SECONDS

    @property
    def is_ready(self) -> bool:
        """Whether it also has a worker, and is not shutting down."""
        return self._status.is_ready and self.is_alive

    @property
    def max_model_len(self) -> int:
        return self._status.max_model_len

    @contextmanager
    def submit(self, requests: Sequence[TextRequest]) -> Iterator[list[Answer]]:
        """Runs the prompts of one call while the block lasts. Leaving it early cancels them."""
        answers = [Answer(request, self.model, self.pacer) for request in requests]
        self._answers |= {answer.id: answer for answer in answers}
        self._send(messages.Submit([request.core for request in requests]))
        try:
            yield answers
        finally:
            for answer in answers:
                self._close(answer)

    async def stats(self) -> GetStatsResponse:
        stats: GetStatsResponse = await self._ask(messages.GetStats())
        return stats

    async def metrics(self) -> bytes:
        self._report_dropped_log_lines()
        return bytes(await self._ask(messages.GetMetrics()))

    async def drain_worker(self, worker_id: str) -> bool:
        """Returns whether there is such a worker."""
        return bool(await self._ask(messages.DrainWorker(worker_id)))

    def count_error(self, error: RequestError) -> None:
        """Reports, for the metrics, that a caller is given this error."""
        self._send(messages.ErrorSent(error.reason))

    async def run(self) -> None:
        """Makes the periodic checks, until the scheduler says to shut down."""
        while not self._shutdown.is_set():
            for answer in unread_limit.over_limit(self._answers.values(), self.config):
                answer.discard_unread(unread_limit.error(self.config))
                self._send(messages.Cancel(answer.id))
            self._report_dropped_log_lines()
            self._notify_watchers()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._shutdown.wait(), _CHECK_SECONDS)

    def receive(self, message: messages.ToFrontend) -> None:
        self._last_heard = time.monotonic()
        match message:
            case messages.Outputs():
                self._apply(message)
            case messages.EngineStatus():
                self._status = message
                self.has_status.set()
                self._notify_watchers()
            case messages.Reply(value):
                if not (query := self._queries.popleft()).cancelled():
                    query.set_result(value)
            case messages.Shutdown():
                self._shutdown.set()
            case messages.Setup():
                raise AssertionError("a second Setup")
            case _:
                assert_never(message)

    def _apply(self, outputs: messages.Outputs) -> None:
        """Outputs for a request that has been closed here are dropped."""
        find = self._answers.get
        for request_id, fingerprint, cached_tokens in outputs.admitted:
            if answer := find(request_id):
                answer.note_admission(fingerprint, cached_tokens)
        for scores in outputs.prompt_logprobs:
            if answer := find(scores.request_id):
                answer.add_prompt_logprobs(scores.entries)
        for request_id, choice, token_id, logprobs, finish, beam_score in outputs.tokens:
            answer = find(request_id)
            if answer and answer.add_token(choice, token_id, logprobs, finish, beam_score):
                self._send(messages.StopChoice(request_id, choice))
        for request_id, choice, failure in outputs.failed_choices:
            if (answer := find(request_id)) and not answer.choices[choice].finish:
                answer.fail(failure)
                self._send(messages.Cancel(request_id))
        for request_id, error in outputs.ended:
            if error and (answer := find(request_id)):
                answer.fail(error)

    def _close(self, answer: Answer) -> None:
        """Reports the request's final usage, and logs it. The log holds no text."""
        del self._answers[answer.id]
        usage = answer.usage
        finishes = [choice.finish for choice in answer.choices if choice.finish]
        total = answer.timings.get("total")
        self._send(
            messages.Closed(answer.id, answer.outcome, usage.completion_tokens, finishes, total)
        )
        log.info(
            "request ended",
            id=answer.id,
            correlation_id=answer.request.correlation_id,
            outcome=answer.outcome,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
            **{f"{name}_seconds": round(seconds, 4) for name, seconds in answer.timings.items()},
        )

    def _ask(self, query: messages.Query) -> asyncio.Future[Any]:
        self._queries.append(reply := asyncio.get_running_loop().create_future())
        self._send(query)
        return reply

    def _report_dropped_log_lines(self) -> None:
        if count := logs.take_dropped_count():
            self._send(messages.LogLinesDropped(count))

    def _notify_watchers(self) -> None:
        for watcher in self.watchers:
            watcher()
