"""Brings new requests' grammars to where their choices start: the beginning, or a resumed place."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from octavo_scheduler.engine.grammars.cache import GrammarCache
from octavo_scheduler.engine.grammars.process import Outcome
from octavo_scheduler.errors import Reason, RequestError, invalid
from octavo_scheduler.grammar.messages import MISFIT, Continuation
from octavo_scheduler.request import Request
from octavo_scheduler.shares import Shares


@dataclass
class _Waiting:
    request: Request
    start: Continuation | None = None
    continuations: dict[int, Continuation] = field(default_factory=dict)  # by resumed choice


class GrammarStarts:
    """The requests that cannot be queued until their grammars have answered."""

    def __init__(
        self,
        grammars: GrammarCache,
        limit: int,
        ready: Callable[[list[Request], Continuation], None],
        failed: Callable[[str, RequestError], None],
    ) -> None:
        """`ready` gets the prompts of one call together. `failed` gets one request's id."""
        self._grammars = grammars
        self._limit = limit
        self._shares = Shares(limit)
        self._ready = ready
        self._failed = failed
        self._waiting: dict[str, _Waiting] = {}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._waiting

    def add(self, requests: list[Request]) -> None:
        """Takes the prompts of one call, which share their settings. Raises RequestError."""
        params = requests[0].params
        assert params.grammar
        if not self._shares.try_take(params.team, len(requests)):
            message = f"{self._limit} requests are waiting for their constraints"
            raise RequestError(Reason.QUEUE_FULL, message)
        self._waiting |= {request.id: _Waiting(request) for request in requests}
        self._grammars.compile(params.grammar.text, [each.id for each in requests], params.team)

    def discard(self, request_id: str) -> None:
        if waiting := self._waiting.pop(request_id, None):
            self._shares.give_back(waiting.request.params.team)

    def compiled(self, request_ids: list[str], start: Outcome) -> None:
        call = [self._waiting[each] for each in request_ids if each in self._waiting]
        if not isinstance(start, Continuation):
            for each in call:
                self._failed(each.request.id, grammar_error(each.request, start))
        elif call and call[0].request.histories:
            self._catch_up(call[0], start)
        elif call:
            self._finish([each.request for each in call], start)

    def advanced(self, request_id: str, choice: int, result: Outcome) -> None:
        """Takes what may follow a resumed choice's tokens."""
        waiting = self._waiting[request_id]
        request = waiting.request
        if not isinstance(result, Continuation):
            self._failed(request_id, grammar_error(request, result))
            return
        waiting.continuations[choice] = result
        if len(found := waiting.continuations) == len(request.histories):
            assert request.resumption and waiting.start
            histories = [h._replace(continuation=found[h.choice]) for h in request.histories]
            resumption = request.resumption._replace(histories=histories)
            self._finish([replace(request, resumption=resumption)], waiting.start)

    def _catch_up(self, waiting: _Waiting, start: Continuation) -> None:
        """Replays resumed tokens, except the first forced ones, which the process has passed."""
        waiting.start = start
        request_id, forced = waiting.request.id, start.forced
        for choice, tokens, _ in waiting.request.histories:
            if tuple(tokens[: len(forced)]) != forced[: len(tokens)]:
                self.advanced(request_id, choice, MISFIT)
                return
            if len(tokens) <= len(forced):
                self.advanced(request_id, choice, start._replace(forced=forced[len(tokens) :]))
            else:
                self._grammars.advance(request_id, choice, tokens[len(forced) :])

    def _finish(self, requests: list[Request], start: Continuation) -> None:
        for request in requests:
            self.discard(request.id)
        self._ready(requests, start)


def grammar_error(request: Request, reason: str | RequestError) -> RequestError:
    if isinstance(reason, RequestError):
        return reason
    if reason == MISFIT:
        return invalid("resume.choices", "the tokens do not fit the request's constraint or tools")
    assert request.params.grammar
    return invalid(request.params.grammar.field, reason)
