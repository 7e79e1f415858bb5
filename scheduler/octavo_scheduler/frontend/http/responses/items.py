"""The items of a response's output, and the stream events that build each item."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import ClassVar

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.frontend.calls.reader import Kind
from octavo_scheduler.frontend.http.reply.json_pieces import JsonList
from octavo_scheduler.frontend.http.responses import tools
from octavo_scheduler.frontend.http.responses.tools import Origin
from octavo_scheduler.json_values import Json, finite_value

Change = tuple[str, Json]  # an event's name after "response.", and its fields


class Item:
    """One output, which gains text until it is closed."""

    kind: ClassVar[Kind] = Kind.ARGUMENTS
    type: ClassVar[str]
    id_prefix: ClassVar[str]

    def __init__(self, item_id: str, index: int, head: Json) -> None:
        """`head` has a call's id and name."""
        self._head = {"type": self.type, "id": f"{self.id_prefix}_{item_id}"} | head
        self._index = index
        self._place = {"item_id": self._head["id"], "output_index": index}
        self._status = "in_progress"
        self._texts: list[str] = []

    def json(self) -> Json:
        return self._head | {"status": self._status} | self._fields("".join(self._texts))

    def opening(self) -> Iterator[Change]:
        yield "output_item.added", {"output_index": self._index, "item": self.json()}

    def extend(self, text: str, logprobs: list[Json]) -> Iterator[Change]:
        self._texts.append(text)
        yield from self._delta(text, logprobs)

    def close(self, status: str, logprobs: list[Json]) -> Iterator[Change]:
        """`logprobs` belong to any final tokens that gave no text."""
        self._status = status
        self._texts = ["".join(self._texts)]
        yield from self._done(self._texts[0], logprobs)
        yield "output_item.done", {"output_index": self._index, "item": self.json()}

    def _fields(self, text: str) -> Json:
        raise NotImplementedError

    def _delta(self, text: str, logprobs: list[Json]) -> Iterator[Change]:
        yield from ()

    def _done(self, text: str, logprobs: list[Json]) -> Iterator[Change]:
        yield from ()


class _WithText(Item):
    """An item whose content is one part of text."""

    part_type: ClassVar[str]

    def opening(self) -> Iterator[Change]:
        yield from super().opening()
        self._place["content_index"] = 0
        yield "content_part.added", self._place | {"part": self._part("")}

    def _part(self, text: str) -> Json:
        return {"type": self.part_type, "text": text}


class _Reasoning(_WithText):
    kind, type, id_prefix = Kind.REASONING, "reasoning", "rs"
    part_type = "reasoning_text"

    def _fields(self, text: str) -> Json:
        return {"content": [self._part(text)] if self._texts else [], "summary": []}

    def _delta(self, text: str, logprobs: list[Json]) -> Iterator[Change]:
        yield f"{self.part_type}.delta", self._place | {"delta": text}

    def _done(self, text: str, logprobs: list[Json]) -> Iterator[Change]:
        yield f"{self.part_type}.done", self._place | {"text": text}
        yield "content_part.done", self._place | {"part": self._part(text)}


class _Message(_WithText):
    """The answer's text, with its logprobs."""

    kind, type, id_prefix = Kind.TEXT, "message", "msg"
    part_type = "output_text"

    def __init__(self, item_id: str, index: int, head: Json) -> None:
        super().__init__(item_id, index, head)
        self._logprobs = JsonList()

    def _part(self, text: str) -> Json:
        return super()._part(text) | {"annotations": [], "logprobs": self._logprobs}

    def _fields(self, text: str) -> Json:
        return {"content": [self._part(text)] if self._texts else [], "role": "assistant"}

    def _delta(self, text: str, logprobs: list[Json]) -> Iterator[Change]:
        self._logprobs.extend(logprobs)
        yield "output_text.delta", self._place | {"delta": text, "logprobs": logprobs}

    def _done(self, text: str, logprobs: list[Json]) -> Iterator[Change]:
        self._logprobs.extend(logprobs)
        yield "output_text.done", self._place | {"text": text, "logprobs": self._logprobs}
        yield "content_part.done", self._place | {"part": self._part(text)}


class _FunctionCall(Item):
    type, id_prefix = "function_call", "fc"

    def _fields(self, text: str) -> Json:
        return {"arguments": text}

    def _delta(self, text: str, logprobs: list[Json]) -> Iterator[Change]:
        yield "function_call_arguments.delta", self._place | {"delta": text}

    def _done(self, text: str, logprobs: list[Json]) -> Iterator[Change]:
        whole = {"name": self._head["name"], "arguments": text}
        yield "function_call_arguments.done", self._place | whole


class _CustomCall(Item):
    """A custom tool's call. Its input is a string inside JSON, so it is sent in one piece."""

    type, id_prefix = "custom_tool_call", "ctc"

    def _fields(self, text: str) -> Json:
        return {"input": tools.custom_input(text)}

    def _done(self, text: str, logprobs: list[Json]) -> Iterator[Change]:
        whole = self._fields(text)
        yield "custom_tool_call_input.delta", self._place | {"delta": whole["input"]}
        yield "custom_tool_call_input.done", self._place | whole


class _SearchCall(Item):
    type, id_prefix = "tool_search_call", "ts"

    def _fields(self, text: str) -> Json:
        arguments = text
        with suppress(ValueError):
            arguments = finite_value(text or "{}")
        return {"execution": "client", "arguments": arguments}


_CALLS = {"function": _FunctionCall, "custom": _CustomCall, tools.SEARCH: _SearchCall}


def new(
    kind: Kind, call: pb.ToolCall | None, origins: Mapping[str, Origin], item_id: str, index: int
) -> Item:
    if not call:
        return (_Reasoning if kind is Kind.REASONING else _Message)(item_id, index, {})
    origin = origins.get(call.name) or Origin("function", call.name)  # the model may invent a tool
    head = {"call_id": call.id, "name": origin.name}
    return _CALLS[origin.type](
        item_id, index, head | ({"namespace": origin.namespace} if origin.namespace else {})
    )
