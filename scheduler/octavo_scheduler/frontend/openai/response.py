"""One completion call, from its validation to the last byte of its reply."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from itertools import chain

import structlog
from fastapi import Response
from starlette.types import Receive, Scope, Send

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.engine_client import EngineClient
from octavo_scheduler.frontend.http import errors as http_errors
from octavo_scheduler.frontend.openai import json_pieces, replies
from octavo_scheduler.frontend.openai.requests import Call
from octavo_scheduler.frontend.openai.whole_reply import WRITE_BYTES, WholeReply
from octavo_scheduler.frontend.output.answer import Answer, joined_fingerprint
from octavo_scheduler.frontend.pacer import Work
from octavo_scheduler.frontend.request import CallInfo, TextRequest
from octavo_scheduler.frontend.validation import checks
from octavo_scheduler.frontend.validation.validator import Validator

log = structlog.get_logger()

_KEEP_ALIVE_SECONDS = 15  # a proxy cuts off a stream that is silent for 30 or 60
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class CompletionResponse(Response):
    """A response that generates its body while it is sent, so that a disconnect can cancel that."""

    def __init__(
        self, engine: EngineClient, validator: Validator, call: Call, info: CallInfo
    ) -> None:
        super().__init__()
        self._engine = engine
        self._validator = validator
        self._call = call
        self._info = info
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
            with self._engine.submit(await self._validate(), self._info) as answers:
                if self._call.stream:
                    await self._stream(answers)
                    return
                reply = WholeReply(self._engine.config, self._engine.pacer)
                await reply.encode(await self._collect(answers))
            if not await reply.send(self._send):  # uvicorn then closes the connection
                log.warning("reply abandoned", id=answers[0].id, reason="it was not read in time")
        except RequestError as error:
            renamed = self._call.with_callers_names(error)
            self._engine.report_error(renamed, self._info)
            if self._has_begun:
                await self._send_event(
                    [json_pieces.encode(http_errors.body(renamed))], is_last=True
                )
            else:
                await http_errors.response(renamed)(scope, receive, self._send)

    async def _validate(self) -> list[TextRequest]:
        arrival = time.monotonic()
        requests = self._call.requests
        checks.at_most("prompt", requests, self._engine.config.max_queue, "prompts")
        valid = []
        for index, request in enumerate(requests):
            try:
                valid.append(await self._validator.generate(request, arrival))
            except RequestError as error:
                which = f" (prompt {index})" if len(requests) > 1 else ""
                raise RequestError(error.reason, error.message + which, error.field) from None
        return valid

    async def _collect(self, answers: list[Answer]) -> replies.Json:
        writer = self._writer(answers)

        async def add(prompt: int, message: pb.StreamGenerateResponse) -> None:
            writer.add(prompt, message)

        last = await self._read_all(answers, add)
        last.fingerprint = joined_fingerprint(answer.fingerprint for answer in answers)
        return writer.envelope(last, writer.take_choices()) | {"usage": replies.usage(answers)}

    async def _stream(self, answers: list[Answer]) -> None:
        writer = self._writer(answers)
        options = self._call.stream_options
        opening = writer.opening_choices()

        async def relay(prompt: int, message: pb.StreamGenerateResponse) -> None:
            writer.add(prompt, message)
            choices = opening + writer.take_choices()
            opening.clear()
            usage = replies.usage(answers) if options.continuous_usage_stats else None
            for choice in choices:
                chunk = writer.envelope(message, [choice])
                if options.include_usage:
                    chunk["usage"] = usage
                is_small = not self._call.logprobs  # and so is quicker to encode at once
                await self._send_event(
                    [json_pieces.encode(chunk)] if is_small else json_pieces.pieces(chunk)
                )

        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            last = await self._read_all(answers, relay)
        finally:
            keeping_alive.cancel()
        if options.include_usage:
            chunk = writer.envelope(last, []) | {"usage": replies.usage(answers)}
            await self._send_event([json_pieces.encode(chunk)])
        await self._send_event(["[DONE]"], is_last=True)

    async def _read_all(
        self,
        answers: list[Answer],
        handle: Callable[[int, pb.StreamGenerateResponse], Awaitable[None]],
    ) -> pb.StreamGenerateResponse:
        """Reads all the prompts' answers at once, until one fails. Returns a last message."""

        async def read(prompt: int) -> pb.StreamGenerateResponse:
            try:
                async for message in answers[prompt].messages(eager=self._call.stream):
                    await handle(prompt, message)
            except RequestError:
                async with self._event_lock:  # the others are cancelled now, so not in mid-event
                    raise
            return message

        try:
            async with asyncio.TaskGroup() as tasks:
                readers = [tasks.create_task(read(prompt)) for prompt in range(len(answers))]
        except* RequestError as failures:
            failure = failures.exceptions[0]
        else:
            return readers[0].result()
        raise failure

    async def _keep_alive(self) -> None:
        """Sends a comment, which clients ignore, while a stream waits in the queue or is moved.

        With no worker it does not begin the reply, which may yet have to be a 503.
        """
        while True:
            wait = self._last_sent + _KEEP_ALIVE_SECONDS - time.monotonic()
            if wait <= 0 and (self._has_begun or self._engine.is_ready):
                await self._send_event(["keep-alive"], field="")
            else:
                await asyncio.sleep(max(wait, 1))

    async def _send_event(
        self, pieces: Iterable[str], *, field: str = "data", is_last: bool = False
    ) -> None:
        """Sends one server-sent event, or a comment if `field` is empty."""
        async with self._event_lock:
            self._last_sent = time.monotonic()
            if not self._has_begun:  # only now, so that a refusal can still have its own status
                self._has_begun = True
                await self._send(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                )
            for data in json_pieces.joined(chain([f"{field}: "], pieces, ["\n\n"]), WRITE_BYTES):
                has_more = not (is_last and data.endswith(b"\n\n"))
                await self._send(
                    {"type": "http.response.body", "body": data, "more_body": has_more}
                )
                if len(data) >= WRITE_BYTES:
                    await self._engine.pacer.wait(Work.STREAMING)

    def _writer(self, answers: list[Answer]) -> replies.Writer:
        request_id = answers[0].id  # as in the logs
        if self._call.is_chat:
            return replies.ChatWriter(request_id, self._call)
        vocabulary = self._engine.model.tokenizer.vocabulary
        return replies.CompletionWriter(request_id, self._call, vocabulary)
