"""Turns an answer into a response's items, and into the events that build them."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.http import errors as http_errors
from octavo_scheduler.frontend.http.openai import logprobs
from octavo_scheduler.frontend.http.openai.writers import OUTPUT_DETAILS
from octavo_scheduler.frontend.http.reply.json_pieces import JsonList
from octavo_scheduler.frontend.http.reply.writer import Event, Json, Writer
from octavo_scheduler.frontend.http.responses.request import ResponsesCall
from octavo_scheduler.frontend.model import ServedModel
from octavo_scheduler.frontend.output.answer import Answer

# For each type of item: how its id starts, and what its delta and done events are named after.
_TYPES = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}


@dataclass
class _Item:
    """One of a response's outputs."""

    type: str
    id: str
    index: int
    call: Json  # a function call's name and id
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)
    logprobs: JsonList = field(default_factory=JsonList)

    @property
    def place(self) -> Json:
        return {"item_id": self.id, "output_index": self.index} | (
            {} if self.call else {"content_index": 0}
        )

    def part(self) -> Json:
        part: Json = {"type": _TYPES[self.type][1], "text": "".join(self.texts)}
        if self.type == "message":
            part |= {"annotations": [], "logprobs": self.logprobs}
        return part

    def json(self) -> Json:
        item: Json = {"type": self.type, "id": self.id, "status": self.status}
        if self.call:
            return item | self.call | {"arguments": "".join(self.texts)}
        item["content"] = [self.part()] if self.texts else []
        return item | {"role": "assistant"} if self.type == "message" else item | {"summary": []}


class ResponseWriter(Writer[ResponsesCall]):
    """The format of /v1/responses. One item is open at a time."""

    def __init__(self, call: ResponsesCall, answers: list[Answer], model: ServedModel) -> None:
        super().__init__(call, answers)
        head = {"id": f"resp_{answers[0].id}", "object": "response", "model": answers[0].model_name}
        self._head = head | {"created_at": int(time.time()), "store": False} | call.repeated
        self._items: list[_Item] = []
        self._numbers = count()
        self._has_begun = False
        self._status = "in_progress"
        self._unplaced_logprobs: list[Json] = []  # of tokens that have given no text yet

    def add(self, prompt: int, message: pb.StreamGenerateResponse) -> None:
        for _ in self.events(prompt, message):
            pass

    def whole(self) -> Json:
        return self._response()

    def events(self, prompt: int, message: pb.StreamGenerateResponse) -> Iterator[Event]:
        yield from self._begin()
        for choice in message.choices:
            if self._call.logprobs is not None:
                entries = logprobs.chat_entries(choice.logprobs, self._call.logprobs)
                self._unplaced_logprobs += entries
            yield from self._extend("reasoning", choice.reasoning)
            for call in choice.tool_calls:
                if not call.name:
                    yield from self._extend("function_call", call.arguments)
            yield from self._extend("message", choice.text)
            for call in choice.tool_calls:
                if call.name:
                    yield from self._open("function_call", {"call_id": call.id, "name": call.name})
                    yield from self._extend("function_call", call.arguments)
            if choice.finish_reason:
                is_cut_off = choice.finish_reason == pb.FINISH_REASON_LENGTH
                self._status = "incomplete" if is_cut_off else "completed"
                if not self._items:
                    yield from self._open("message", {})
                yield from self._close(self._status)

    def last_events(self) -> Iterator[Event]:
        yield self._event(self._status, response=self._response())

    def error_events(self, error: RequestError) -> Iterator[Event]:
        yield from self._begin()
        self._status = "failed"
        details = http_errors.body(error)["error"]
        # With `error`, OpenAI's client raises. It would pass the documented fields over.
        flat = {"type": "error", "sequence_number": next(self._numbers), "error": details}
        yield Event(details | flat, "error")
        yield self._event("failed", response=self._response() | {"error": details})

    def _begin(self) -> Iterator[Event]:
        if not self._has_begun:
            self._has_begun = True
            yield self._event("created", response=self._response())
            yield self._event("in_progress", response=self._response())

    def _open(self, kind: str, call: Json) -> Iterator[Event]:
        yield from self._close("completed")
        index = len(self._items)
        item = _Item(kind, f"{_TYPES[kind][0]}_{self._answers[0].id}{index}", index, call)
        self._items.append(item)
        yield self._event("output_item.added", output_index=index, item=item.json())
        if not call:
            yield self._event("content_part.added", **item.place, part=item.part())

    def _extend(self, kind: str, text: str) -> Iterator[Event]:
        if not text:
            return
        if not self._items or self._items[-1].type != kind:
            yield from self._open(kind, {})
        item = self._items[-1]
        item.texts.append(text)
        entries, self._unplaced_logprobs = self._unplaced_logprobs, []
        details = {}
        if kind == "message":
            item.logprobs.extend(entries)
            details["logprobs"] = entries
        yield self._event(f"{_TYPES[kind][1]}.delta", **item.place, delta=text, **details)

    def _close(self, status: str) -> Iterator[Event]:
        if not self._items:
            return
        item = self._items[-1]
        item.status = status
        item.texts = ["".join(item.texts)]
        whole: Json = {"text": item.texts[0]}
        if item.call:
            whole = {"name": item.call["name"], "arguments": item.texts[0]}
        elif item.type == "message":
            item.logprobs.extend(self._unplaced_logprobs if self._status == status else [])
            whole["logprobs"] = item.logprobs
        yield self._event(f"{_TYPES[item.type][1]}.done", **item.place, **whole)
        if not item.call:
            yield self._event("content_part.done", **item.place, part=item.part())
        yield self._event("output_item.done", output_index=item.index, item=item.json())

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
