"""A front end's view of the scheduler."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from itertools import count
from typing import Any, assert_never

from octavo_common import logs
from octavo_common.protos.admin_pb2 import GetStatsResponse
from octavo_scheduler import messages
from octavo_scheduler.access.keys import Keys
from octavo_scheduler.channel import Channel
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend import request_log
from octavo_scheduler.frontend.model import ServedModel
from octavo_scheduler.frontend.output import unread_limit
from octavo_scheduler.frontend.output.answer import Answer
from octavo_scheduler.frontend.output.resumed_answer import ResumedAnswer
from octavo_scheduler.frontend.output.streams import StreamTable
from octavo_scheduler.frontend.pacer import Pacer
from octavo_scheduler.frontend.request import CallInfo, TextRequest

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
        trace: Callable[[Answer, float], str] | None = None,
    ) -> None:
        """`trace` is given each request that has ended, and when. It returns the trace's id."""
        self._trace = trace
        self.config = config
        self.model = model
        self.pacer = pacer
        self._send = send
        self._status = messages.EngineStatus(is_ready=False, max_model_len=model.spec.max_len)
        self.adapters: dict[str, messages.AdapterInfo] = {}  # by name; it is updated in place
        self.keys = Keys({})  # the scheduler sends the real ones before its status
        self.has_status = asyncio.Event()
        self.watchers: list[Callable[[], None]] = []  # called when `is_ready` may have changed
        self._last_heard = time.monotonic()
        self._answers: dict[str, Answer] = {}
        self._streams = StreamTable()
        self._queries: dict[int, asyncio.Future[Any]] = {}
        self._query_numbers = count()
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

    @property
    def weights_id(self) -> str:
        return self._status.weights_id

    @asynccontextmanager
    async def submit(
        self, requests: Sequence[TextRequest], call: CallInfo
    ) -> AsyncIterator[list[Answer]]:
        """Runs the prompts of one call while the block lasts. Leaving it early cancels them."""
        answers = [
            (ResumedAnswer if each.delivered else Answer)(
                each, call, self.model, self.pacer, self._send
            )
            for each in requests
        ]
        submitted = [await answer.for_scheduler() for answer in answers]
        if all(answer.is_complete for answer in answers):  # a stream that broke after its end
            yield answers
            return
        for index, answer in enumerate(answers):
            self._answers[answer.id] = answer
            numbers = self._streams.add(answer.id, answer.streams)
            submitted[index] = replace(submitted[index], streams=numbers)
        self._send(messages.Submit(submitted))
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

    async def change(self, change: messages.DrainWorker | messages.UnloadAdapter) -> None:
        if error := await self._ask(change):
            raise error

    async def load_adapter(self, new: messages.LoadAdapter) -> None:
        """Call it for one adapter at a time. Other messages pass between the adapter's pieces."""
        for index, data in enumerate(new.adapter.pieces):
            await self._ask(messages.StagePiece(index, data))
        if error := await self._ask(replace(new, adapter=replace(new.adapter, pieces=()))):
            raise error

    def report_error(self, error: RequestError, call: CallInfo) -> None:
        """Counts and logs that a caller is given this error."""
        request_log.log_error(error, call)
        self._send(messages.ErrorSent(error.reason))

    async def run(self) -> None:
        """Makes the periodic checks, until the scheduler says to shut down."""
        while not self._shutdown.is_set():
            unattended = [each for each in self._answers.values() if not each.awaits_tokens]
            for answer in unread_limit.over_limit(self._answers.values(), self.config):
                answer.discard_unread(unread_limit.error(self.config))
                self._send(messages.Cancel(answer.id))
            for answer in unattended:
                answer.catch_up()
            self._report_dropped_log_lines()
            self._notify_watchers()
            self._send(messages.Alive())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._shutdown.wait(), _CHECK_SECONDS)

    def receive(self, message: messages.ToFrontend) -> None:
        self._last_heard = time.monotonic()
        match message:
            case messages.Outputs():
                self._apply(message)
            case messages.EngineStatus():
                self._status = message
                self.adapters.clear()
                self.adapters.update(message.adapters)
                self.has_status.set()
                self._notify_watchers()
            case Keys():
                self.keys = message
            case messages.Reply(number, value):
                if not (query := self._queries.pop(number)).cancelled():
                    query.set_result(value)
            case messages.Shutdown():
                self._shutdown.set()
            case _:
                assert_never(message)

    def _apply(self, outputs: messages.Outputs) -> None:
        """Outputs for a request that has been closed here are dropped."""
        find = self._answers.get
        for scores in outputs.prompt_logprobs:
            if answer := find(scores.request_id):
                answer.add_prompt_logprobs(scores.entries)
        if outputs.tokens:
            self._streams.deliver(outputs.tokens)
        for transition in outputs.transitions:
            if answer := find(transition.request_id):
                answer.note(transition)
        for request_id, choice, failure in outputs.failed_choices:
            if (answer := find(request_id)) and not answer.choices[choice].finish:
                answer.fail(failure)
                self._send(messages.Cancel(request_id))
        for request_id, error in outputs.ended:
            self._streams.remove(request_id)
            if error and (answer := find(request_id)):
                answer.fail(error)

    def _close(self, answer: Answer) -> None:
        """Reports the request's final usage, and traces and logs it."""
        del self._answers[answer.id]
        answer.close()
        finishes = [choice.finish for choice in answer.choices if choice.finish]
        total = answer.timings.get("total")
        self._send(messages.Closed(answer.id, answer.outcome, answer.new_lengths, finishes, total))
        end = time.monotonic() if total is None else answer.request.core.arrival + total
        request_log.log_end(answer, end, self._trace(answer, end) if self._trace else "")

    def _ask(self, query: messages.Query) -> asyncio.Future[Any]:
        number = next(self._query_numbers)
        reply = self._queries[number] = asyncio.get_running_loop().create_future()
        self._send(messages.Ask(number, query))
        return reply

    def _report_dropped_log_lines(self) -> None:
        if dropped := logs.take_dropped_count():
            self._send(messages.LogLinesDropped(dropped))

    def _notify_watchers(self) -> None:
        for watcher in self.watchers:
            watcher()
