"""One call that generates, from its validation to the last byte of its reply."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import structlog
from fastapi import Response
from starlette.types import Receive, Scope, Send

from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.engine_client import EngineClient
from octavo_scheduler.frontend.http import errors as http_errors
from octavo_scheduler.frontend.http.call import Call, with_callers_names
from octavo_scheduler.frontend.http.reply import json_pieces
from octavo_scheduler.frontend.http.reply.whole import WRITE_BYTES, WholeReply
from octavo_scheduler.frontend.http.reply.writer import Event, Writer
from octavo_scheduler.frontend.model import ServedModel
from octavo_scheduler.frontend.output.answer import Answer
from octavo_scheduler.frontend.pacer import Work
from octavo_scheduler.frontend.request import CallInfo, TextRequest
from octavo_scheduler.frontend.validation import checks
from octavo_scheduler.frontend.validation.validator import Validator

log = structlog.get_logger()

WriterType = Callable[[Any, list[Answer], ServedModel], Writer[Any]]

_KEEP_ALIVE_SECONDS = 15  # a proxy cuts off a stream that is silent for 30 or 60
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class GeneratedReply(Response):
    """A response that generates its body while it is sent, so that a disconnect can cancel that."""

    def __init__(
        self,
        engine: EngineClient,
        validator: Validator,
        call: Call,
        writer_type: WriterType,
        info: CallInfo,
    ) -> None:
        super().__init__()
        self._engine = engine
        self._validator = validator
        self._call = call
        self._writer_type = writer_type
        self._info = info
        self._has_large_events = call.requests[0].logprobs
        self._has_begun = False  # whether the status has been sent
        self._event_lock = asyncio.Lock()  # a large event takes several writes
        self._last_sent = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send

        async def wait_for_disconnect() -> None:
            await receive()  # the body has been read, so this is the next event

        async with asyncio.TaskGroup() as tasks:
            work = tasks.create_task(self._respond(scope, receive))
            watch = tasks.create_task(wait_for_disconnect())
            watch.add_done_callback(lambda _: work.cancel())
            work.add_done_callback(lambda _: watch.cancel())

    async def _respond(self, scope: Scope, receive: Receive) -> None:
        try:
            async with self._engine.submit(await self._validate(), self._info) as answers:
                self._writer = self._writer_type(self._call, answers, self._engine.model)
                if self._call.stream:
                    await self._stream(answers)
                    return
                reply = WholeReply(self._engine.config, self._engine.pacer)
                await self._read_all(answers)
                await reply.encode(self._writer.whole())
            if not await reply.send(self._send):  # uvicorn then closes the connection
                log.warning("reply abandoned", id=answers[0].id, reason="it was not read in time")
        except RequestError as error:
            renamed = with_callers_names(error, self._call.field_names)
            self._engine.report_error(renamed, self._info)
            if self._has_begun:
                await self._send_last(self._writer.error_events(renamed))
            else:
                await http_errors.response(renamed, scope["path"])(scope, receive, self._send)

    async def _validate(self) -> list[TextRequest]:
        arrival = time.monotonic()
        requests = self._call.requests
        checks.at_most("prompt", requests, self._engine.config.max_queue, "prompts")
        valid = []
        for index, request in enumerate(requests):
            try:
                limit = self._engine.max_model_len
                valid.append(
                    await self._validator.generate(request, arrival, limit, self._info.team)
                )
            except RequestError as error:
                which = f" (prompt {index})" if len(requests) > 1 else ""
                raise RequestError(
                    error.reason, error.message + which, error.field, error.numbers
                ) from None
        return valid

    async def _stream(self, answers: list[Answer]) -> None:
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            await self._read_all(answers)
        finally:
            keeping_alive.cancel()
        await self._send_last(self._writer.last_events())

    async def _read_all(self, answers: list[Answer]) -> None:
        """Reads all the prompts' answers at once, until one fails."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for prompt in range(1, len(answers)):
                    tasks.create_task(self._read(prompt, answers[prompt]))
                await self._read(0, answers[0])
        except* RequestError as failures:
            failure = failures.exceptions[0]
        else:
            return
        raise failure

    async def _read(self, prompt: int, answer: Answer) -> None:
        writer, is_stream = self._writer, self._call.stream
        try:
            async for message in answer.messages(eager=is_stream):
                if is_stream:
                    await self._write(self._text_of(writer.events(prompt, message)))
                else:
                    writer.add(prompt, message)
        except RequestError:
            async with self._event_lock:  # so that no other reader is cancelled in mid-event
                raise

    async def _keep_alive(self) -> None:
        """Sends a comment, which clients ignore, while a stream waits in the queue or is moved.

        With no worker it does not begin the reply, which may yet have to be a 503.
        """
        while True:
            wait = self._last_sent + _KEEP_ALIVE_SECONDS - time.monotonic()
            if wait <= 0 and (self._has_begun or self._engine.is_ready):
                await self._write([": keep-alive\n\n"])
            else:
                await asyncio.sleep(max(wait, 1))

    async def _send_last(self, events: Iterable[Event]) -> None:
        await self._write(self._text_of(events))
        await self._send({"type": "http.response.body"})

    def _text_of(self, events: Iterable[Event]) -> Iterator[str]:
        for data, name in events:
            yield f"event: {name}\ndata: " if name else "data: "
            if isinstance(data, str):
                yield data
            elif self._has_large_events:
                yield from json_pieces.pieces(data)
            else:
                yield json_pieces.encode(data)
            yield "\n\n"

    async def _write(self, pieces: Iterable[str]) -> None:
        """Sends whole server-sent events or comments, in one write unless they are large."""
        async with self._event_lock:
            for data in json_pieces.joined(pieces, WRITE_BYTES):
                self._last_sent = time.monotonic()
                if not self._has_begun:  # only now, so that a refusal can still have its own status
                    self._has_begun = True
                    await self._send(
                        {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                    )
                await self._send({"type": "http.response.body", "body": data, "more_body": True})
                if len(data) >= WRITE_BYTES:
                    await self._engine.pacer.wait(Work.NEXT_PIECE)
