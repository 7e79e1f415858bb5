"""The requests that front ends have submitted and not yet closed."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import assert_never

from octavo_scheduler import messages
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.engine.adapters import Adapters
from octavo_scheduler.engine.context_length import ContextLength
from octavo_scheduler.engine.frontends.process import Frontend
from octavo_scheduler.engine.grammars.cache import GrammarCache
from octavo_scheduler.engine.grammars.process import Outcome
from octavo_scheduler.engine.grammars.starts import GrammarStarts, grammar_error
from octavo_scheduler.engine.metrics import Metrics, RequestProgress
from octavo_scheduler.engine.streams import Arrivals, Streams
from octavo_scheduler.engine.team_limits import Allowance
from octavo_scheduler.engine.timers import Timers
from octavo_scheduler.errors import Reason, RequestError, cannot_resume
from octavo_scheduler.grammar.messages import ChoiceKey, Continuation, TokenizerSpec
from octavo_scheduler.outputs import (
    Event,
    Failure,
    FailureReason,
    Finished,
    MaskWanted,
    PromptLogprobs,
)
from octavo_scheduler.request import Request
from octavo_scheduler.transitions import Admitted, Interrupted

_ERRORS = {
    FailureReason.NON_FINITE_LOGITS: RequestError(
        Reason.NON_FINITE_LOGITS,
        "the logits are not finite; a wider --dtype or --kv-cache-dtype may cure it",
    ),
    FailureReason.CRASHES_WORKERS: RequestError(
        Reason.CRASHES_WORKERS, "workers keep crashing on this request, even when it runs alone"
    ),
    FailureReason.ADAPTER_DOES_NOT_FIT: RequestError(
        Reason.ADAPTER_DOES_NOT_FIT, "no worker has memory for this adapter; their logs say more"
    ),
}


@dataclass(slots=True)
class _Entry:
    """What the engine keeps of one request."""

    frontend: Frontend
    progress: RequestProgress
    allowance: Allowance  # its team's
    streams: list[int]  # each choice's row in `Streams`
    start: Continuation | None = None  # what its grammar allows first
    has_ended: bool = False  # whether its last message has been sent


class OpenRequests:
    """Puts requests into the core, and puts the core's outputs into their front ends' outboxes.

    Every request ends exactly once, in `end`, which is the only source of `messages.Ended`.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        core: Scheduler,
        context_length: ContextLength,
        adapters: Adapters,
        metrics: Metrics,
        no_worker_timers: Timers,
        tokenizer: TokenizerSpec,
        tick_soon: Callable[[], None],
    ) -> None:
        self.grammars = GrammarCache(tokenizer, self)
        self.weights_id = ""  # of the ready workers
        self._tick_soon = tick_soon
        self._max_queue = config.max_queue
        self._core = core
        self._context_length = context_length
        self._adapters = adapters
        self._metrics = metrics
        self._no_worker_timers = no_worker_timers
        self._entries: dict[str, _Entry] = {}
        self._starts = GrammarStarts(self.grammars, config.max_queue, self._start, self.end)
        self.streams = Streams(self._count_arrivals)
        self._allowances = defaultdict[str, Allowance](Allowance)  # by the team's name
        self._awaiting_length_check: set[str] = set()  # requests that came before any worker

    def __len__(self) -> int:
        return len(self._entries)

    def ids(self, frontend: Frontend | None = None) -> list[str]:
        """The ids of one front end's requests, or of all requests."""
        return [key for key, entry in self._entries.items() if frontend in (None, entry.frontend)]

    def submit(
        self, frontend: Frontend, requests: list[Request], refusal: RequestError | None = None
    ) -> None:
        """Queues the prompts of one call, or refuses them all."""
        allowance = self.allowance(requests[0].params.team)
        try:
            requests = list(map(self._adapters.attach, requests))
            allowance.check(requests)
        except RequestError as error:
            refusal = refusal or error
        for request in requests:
            allowance.take(request)
            progress, streams = self._metrics.begin(request), self.streams.open(request, frontend)
            self._entries[request.id] = _Entry(frontend, progress, allowance, streams)
        try:
            if refusal:
                raise RequestError(*refusal.args)
            if requests[0].params.grammar:
                self._starts.add(requests)
            else:
                self._enqueue(requests)
        except RequestError as error:
            self.end_all([request.id for request in requests], error)

    def fleet_changed(self, weights_id: str) -> None:
        """Fits the requests that came before any worker, and starts timers for stranded ones."""
        self.weights_id = weights_id
        if self._context_length.has_workers:
            for request_id in list(self._awaiting_length_check):
                self._withdraw(request_id)
                self._enqueue([self._entries[request_id].progress.request])
        self._no_worker_timers.set_to(self._core.stranded())

    def allowance(self, team: str) -> Allowance:
        """The team's allowance, less all the tokens that it has been given."""
        allowance = self._allowances[team]
        allowance.tokens -= self.streams.take_team_tokens(team)
        return allowance

    def deliver(self) -> None:
        """Passes on all that the core has reported."""
        if not self._core.outputs:
            return
        outputs = self._core.outputs.take()
        if outputs.token_ids:
            self.streams.deliver(outputs, time.monotonic())
        for event in outputs.events:
            self._deliver_event(event)

    def stop_choice(self, request_id: str, choice: int) -> None:
        self._core.stop_choice(request_id, choice)
        if request_id not in self._core.requests:
            self.end(request_id)

    def end(self, request_id: str, error: RequestError | None = None) -> None:
        """Frees whatever the request holds, and sends its last message, unless it has ended."""
        self.deliver()  # which may end the request first
        if entry := self._open_entry(request_id):
            entry.has_ended = True
            self._metrics.end_first_wait(entry.progress)
            entry.allowance.release(entry.progress.request, has_run=bool(entry.progress.started))
            self._withdraw(request_id)
            self.grammars.release(request_id)
            entry.frontend.outbox.ended.append(messages.Ended(request_id, error))

    def end_all(self, request_ids: Iterable[str], error: RequestError | None = None) -> None:
        for request_id in request_ids:
            self.end(request_id, error)

    def close(self, report: messages.Closed) -> None:
        """Forgets a request, and counts its outcome."""
        self.end(report.request_id)
        entry = self._entries[report.request_id]
        num_tokens = sum(self.streams.num_tokens(entry.streams))
        last_token_time = self.streams.last_token_time(entry.streams)
        self._metrics.count_outcome(entry.progress, report, num_tokens, last_token_time)
        self.streams.close(entry.streams)
        del self._entries[report.request_id]

    def abandon(self, frontend: Frontend) -> int:
        """Cancels and forgets the requests of a front end that has exited. Returns how many."""
        self.deliver()
        request_ids = self.ids(frontend)
        for request_id in request_ids:
            num_tokens = sum(self.streams.num_tokens(self._entries[request_id].streams))
            self.close(messages.Closed(request_id, "frontend_exited", [num_tokens], [], None))
        return len(request_ids)

    # From the grammars' processes. A request may have ended meanwhile.

    def compiled(self, request_ids: list[str], result: Outcome) -> None:
        self._starts.compiled(request_ids, result)
        self._tick_soon()

    def advanced(self, results: Mapping[ChoiceKey, Outcome]) -> None:
        for (request_id, choice), result in results.items():
            if request_id in self._starts:
                self._starts.advanced(request_id, choice, result)
            elif isinstance(result, Continuation):
                self._core.set_continuation(request_id, choice, result)
            elif entry := self._open_entry(request_id):
                error = grammar_error(entry.progress.request, result)
                entry.frontend.outbox.failed_choices.append(
                    messages.FailedChoice(request_id, choice, error)
                )
                self.stop_choice(request_id, choice)
        self._tick_soon()

    def running_late(self, choices: Iterable[ChoiceKey]) -> None:
        for request_id, choice in choices:
            self._core.set_continuation(request_id, choice, None)
        self._tick_soon()

    def _count_arrivals(self, arrivals: Arrivals) -> None:
        for first_time, request_id in arrivals.first_times:
            self._metrics.count_first_token(self._entries[request_id].progress, first_time)
        self._metrics.tokens.add(arrivals.num_tokens, arrivals.gaps)

    def _deliver_event(self, event: Event) -> None:
        entry = self._entries[request_id := event.request_id]
        outbox = entry.frontend.outbox
        match event:
            case MaskWanted():
                if not entry.has_ended:
                    self.grammars.advance(request_id, event.choice, (event.token_id,))
            case Finished():
                self.end(request_id)
            case Admitted():
                self._metrics.count_admission(entry.progress, event.cached_tokens)
                suffix = _adapter_suffix(entry.progress.request)
                fingerprint, weights = event.fingerprint + suffix, self.weights_id + suffix
                outbox.transitions.append(event._replace(fingerprint=fingerprint, weights=weights))
            case Interrupted():
                outbox.transitions.append(event)
            case PromptLogprobs():
                outbox.prompt_logprobs.append(event)
            case Failure(reason=reason, choice=choice):
                if choice is None:
                    self.end(request_id, _ERRORS[reason])
                else:
                    failed = messages.FailedChoice(request_id, choice, _ERRORS[reason])
                    outbox.failed_choices.append(failed)
            case _:
                assert_never(event)

    def _open_entry(self, request_id: str) -> _Entry | None:
        entry = self._entries.get(request_id)
        return None if not entry or entry.has_ended else entry

    def _start(self, requests: list[Request], start: Continuation) -> None:
        for request in requests:
            entry = self._entries[request.id]
            entry.start, entry.progress.request = start, request
        self._enqueue(requests)

    def _enqueue(self, requests: list[Request]) -> None:
        ids = [request.id for request in requests]
        try:
            self._check_weights(requests[0])
            requests = [self._context_length.fit(request) for request in requests]
        except RequestError as error:
            self.end_all(ids, error)
            return
        if not self._context_length.has_workers:
            self._awaiting_length_check.update(ids)
            for request_id in ids:
                self._no_worker_timers.add(request_id)
        for each in requests:
            arrival = each.arrival - (each.resumption.age if each.resumption else 0)
            entry = self._entries[each.id]
            self._core.add(
                each.id,
                each.prompt,
                each.params,
                entry.streams,
                arrival,
                each.prompt_hashes,
                entry.start,
                each.histories,
            )
        if shed := self._core.shed(ids):
            message = f"{self._max_queue} requests are waiting, and no other team has more of them"
            self.end_all(shed, RequestError(Reason.QUEUE_FULL, message))
        for entry in map(self._entries.__getitem__, ids):
            entry.progress.is_in_first_wait = not entry.has_ended

    def _check_weights(self, request: Request) -> None:
        """Refuses to resume on other weights. With no worker, the check waits for one to join."""
        now = self.weights_id + _adapter_suffix(request)
        if self.weights_id and request.resumption and (then := request.resumption.weights) != now:
            raise cannot_resume(f"the stream began with the weights {then}, and these are {now}")

    def _withdraw(self, request_id: str) -> None:
        self._core.cancel(request_id)
        self._starts.discard(request_id)
        self._awaiting_length_check.discard(request_id)
        self._no_worker_timers.discard(request_id)


def _adapter_suffix(request: Request) -> str:
    """What an adapter adds to a fingerprint, and to the id of the weights."""
    return f"-{request.params.adapter.digest[:8]}" if request.params.adapter else ""
