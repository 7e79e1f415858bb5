"""Turns an answer into a message's content blocks, and into the events that build them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.calls.reader import Kind
from octavo_scheduler.frontend.http import errors as http_errors
from octavo_scheduler.frontend.http.anthropic import signatures
from octavo_scheduler.frontend.http.anthropic.request import MessagesCall
from octavo_scheduler.frontend.http.reply import json_pieces
from octavo_scheduler.frontend.http.reply.writer import Event, Writer, parts_of
from octavo_scheduler.frontend.model import ServedModel
from octavo_scheduler.frontend.output.answer import Answer
from octavo_scheduler.json_values import Json, finite_value

_TYPES = {Kind.TEXT: "text", Kind.REASONING: "thinking", Kind.ARGUMENTS: "tool_use"}


@dataclass
class _Block:
    """One of a message's content blocks."""

    type: str
    call: pb.ToolCall | None = None
    texts: list[str] = field(default_factory=list)


class MessageWriter(Writer[MessagesCall]):
    """The format of /v1/messages. One block is open at a time."""

    def __init__(self, call: MessagesCall, answers: list[Answer], model: ServedModel) -> None:
        super().__init__(call, answers)
        (self._answer,) = answers
        self._open_block: _Block | None = None
        self._content: list[Json] = []  # the blocks that are closed
        self._has_begun = False
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def whole(self) -> Json:
        answer = self._answer
        head = {"id": f"msg_{answer.id}", "type": "message", "role": "assistant"}
        head |= {"model": answer.model_name, "system_fingerprint": self._fingerprint}
        return head | {"content": list(self._content), "usage": self._usage()} | self._stop

    def events(self, prompt: int, message: pb.StreamGenerateResponse) -> Iterator[Event]:
        if not self._has_begun:
            self._has_begun = True
            yield _event("message_start", message=self.whole())
        for choice in message.choices:
            for kind, text, call in parts_of(choice):
                if call or not self._open_block or self._open_block.type != _TYPES[kind]:
                    yield from self._close()
                    self._open_block = _Block(_TYPES[kind], call)
                    start = self._json(self._open_block)
                    yield _event(
                        "content_block_start", index=len(self._content), content_block=start
                    )
                yield from self._extend(self._open_block, text)
            if choice.finish_reason:
                self._stop = self._stop_of(choice)
                yield from self._close(is_cut_off=choice.finish_reason == pb.FINISH_REASON_LENGTH)

    def last_events(self) -> Iterator[Event]:
        yield _event("message_delta", delta=self._stop, usage=self._usage())
        yield _event("message_stop")

    def error_events(self, error: RequestError) -> Iterator[Event]:
        yield Event(http_errors.body(error, http_errors.MESSAGES_PATH), "error")

    def _extend(self, block: _Block, text: str) -> Iterator[Event]:
        if not text:
            return
        block.texts.append(text)
        if block.call:
            if block.call.name in self._call.eager_tools:
                yield self._delta("input_json", "partial_json", text)
        elif block.type == "text" or not self._call.omits_thinking:
            yield self._delta(block.type, block.type, text)

    def _close(self, is_cut_off: bool = False) -> Iterator[Event]:
        if not (block := self._open_block):
            return
        whole = self._json(block, is_cut_off)
        if block.call and block.call.name not in self._call.eager_tools:
            yield self._delta("input_json", "partial_json", json_pieces.encode(whole["input"]))
        elif block.type == "thinking":
            yield self._delta("signature", "signature", whole["signature"])
        yield _event("content_block_stop", index=len(self._content))
        self._content.append(whole)
        self._open_block = None

    def _delta(self, kind: str, name: str, text: str) -> Event:
        delta = {"type": f"{kind}_delta", name: text}
        return _event("content_block_delta", index=len(self._content), delta=delta)

    def _json(self, block: _Block, is_cut_off: bool = False) -> Json:
        text = "".join(block.texts)
        if call := block.call:
            arguments = _input_of(text or "{}", is_cut_off)
            return {"type": block.type, "id": call.id, "name": call.name, "input": arguments}
        if block.type == "text":
            return {"type": "text", "text": text}
        shown, carried = ("", text) if self._call.omits_thinking else (text, "")
        signature = signatures.carrying(carried) if text else ""
        return {"type": "thinking", "thinking": shown, "signature": signature}

    def _stop_of(self, choice: pb.Choice) -> Json:
        stopping = self._call.requests[0].stopping
        reason, sequence = "end_turn", None
        if choice.finish_reason == pb.FINISH_REASON_TOOL_CALLS:
            reason = "tool_use"
        elif choice.finish_reason == pb.FINISH_REASON_LENGTH:
            has_all = self._answer.usage.completion_tokens >= stopping.max_tokens
            reason = "max_tokens" if has_all else "model_context_window_exceeded"
        elif choice.matched_stop in stopping.stop:
            reason, sequence = "stop_sequence", choice.matched_stop
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Anthropic's three counts of input add up to the prompt. Cache writes count as 0."""
        counts = self._answer.usage
        return {
            "input_tokens": counts.prompt_tokens - counts.cached_tokens,
            "cache_read_input_tokens": counts.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": counts.completion_tokens,
            "output_tokens_details": {"thinking_tokens": counts.reasoning_tokens},
        }


def _event(kind: str, **fields: object) -> Event:
    return Event({"type": kind, **fields}, kind)


def _input_of(arguments: str, is_cut_off: bool) -> Json:
    """A tool's input must be an object. Other text is wrapped, so that an error can show it."""
    with suppress(ValueError):
        if isinstance(value := finite_value(arguments, is_cut_off), dict):
            return value
    return {"INVALID_JSON": arguments}
