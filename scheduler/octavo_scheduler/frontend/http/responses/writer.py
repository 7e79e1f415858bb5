"""Turns an answer into a response, and into the events that build it."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.calls.reader import Kind
from octavo_scheduler.frontend.http import errors as http_errors
from octavo_scheduler.frontend.http.openai import logprobs
from octavo_scheduler.frontend.http.openai.writers import OUTPUT_DETAILS
from octavo_scheduler.frontend.http.reply.writer import Event, Totals, Writer, parts_of
from octavo_scheduler.frontend.http.responses import items
from octavo_scheduler.frontend.http.responses.request import ResponsesCall
from octavo_scheduler.json_values import Json


class ResponseWriter(Writer[ResponsesCall]):
    """The format of /v1/responses. One item is open at a time."""

    def __init__(self, call: ResponsesCall, answers: Sequence[Totals], model: object) -> None:
        super().__init__(call, answers)
        head = {"id": f"resp_{answers[0].id}", "object": "response", "model": answers[0].model_name}
        self._head = head | {"created_at": int(time.time()), "store": False} | call.repeated
        self._items: list[items.Item] = []
        self._numbers = count()
        self._has_begun = False
        self._status = "in_progress"
        self._unplaced_logprobs: list[Json] = []  # of tokens that have given no text yet

    def whole(self) -> Json:
        return self._response()

    def events(self, prompt: int, message: pb.StreamGenerateResponse) -> Iterator[Event]:
        yield from self._begin()
        for choice in message.choices:
            if self._call.logprobs is not None:
                entries = logprobs.chat_entries(choice.logprobs, self._call.logprobs)
                self._unplaced_logprobs += entries
            for kind, text, call in parts_of(choice):
                if call or not self._items or self._items[-1].kind is not kind:
                    yield from self._open(kind, call)
                yield from self._extend(text)
            if choice.finish_reason:
                is_cut_off = choice.finish_reason == pb.FINISH_REASON_LENGTH
                self._status = "incomplete" if is_cut_off else "completed"
                if not self._items:
                    yield from self._open(Kind.TEXT)
                yield from self._close(self._status)

    def last_events(self) -> Iterator[Event]:
        yield self._event(self._status, response=self._response())

    def error_events(self, error: RequestError) -> Iterator[Event]:
        yield from self._begin()
        self._status = "failed"
        details = http_errors.body(error)["error"]
        # OpenAI's client raises only if there is an `error` key. It ignores the documented fields.
        flat = {"type": "error", "sequence_number": next(self._numbers), "error": details}
        yield Event(details | flat, "error")
        yield self._event("failed", response=self._response() | {"error": details})

    def _begin(self) -> Iterator[Event]:
        if not self._has_begun:
            self._has_begun = True
            yield self._event("created", response=self._response())
            yield self._event("in_progress", response=self._response())

    def _open(self, kind: Kind, call: pb.ToolCall | None = None) -> Iterator[Event]:
        yield from self._close("completed")
        index = len(self._items)
        item = items.new(kind, call, self._call.origins, f"{self._answers[0].id}{index}", index)
        self._items.append(item)
        yield from self._events(item.opening())

    def _extend(self, text: str) -> Iterator[Event]:
        if text:
            entries, self._unplaced_logprobs = self._unplaced_logprobs, []
            yield from self._events(self._items[-1].extend(text, entries))

    def _close(self, status: str) -> Iterator[Event]:
        if self._items:
            entries = self._unplaced_logprobs if self._status == status else []
            yield from self._events(self._items[-1].close(status, entries))

    def _events(self, changes: Iterable[items.Change]) -> Iterator[Event]:
        return (self._event(name, **fields) for name, fields in changes)

    def _event(self, name: str, /, **fields: object) -> Event:
        kind = f"response.{name}"
        return Event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)

    def _response(self) -> Json:
        counts = self._answers[0].usage
        usage = {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": counts.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": counts.completion_tokens,
            "output_tokens_details": {name: getattr(counts, name) for name in OUTPUT_DETAILS},
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        }
        is_cut_off = self._status == "incomplete"
        return self._head | {
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": [item.json() for item in self._items],
            "usage": None if self._status == "in_progress" else usage,
            "system_fingerprint": self._fingerprint,
        }
