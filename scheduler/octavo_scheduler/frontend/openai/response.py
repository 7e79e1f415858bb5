"""One completion request, from its body to the last byte of its reply."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.engine.engine import Engine
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.http import errors as http_errors
from octavo_scheduler.frontend.openai import replies, requests
from octavo_scheduler.frontend.openai.bodies import ChatBody, CompletionBody
from octavo_scheduler.frontend.output.answer import Answer
from octavo_scheduler.frontend.validation import checks
from octavo_scheduler.frontend.validation.validator import Validator
from octavo_scheduler.request import Request

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class CompletionResponse(Response):
    """It does the work while it is being sent, so that a disconnect can cancel that work."""

    def __init__(
        self,
        engine: Engine,
        validator: Validator,
        body: CompletionBody | ChatBody,
        messages: list[pb.GenerateRequest],
    ) -> None:
        super().__init__()
        self._engine, self._validator = engine, validator
        self._body, self._messages, self._has_begun = body, messages, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        async with asyncio.TaskGroup() as tasks:
            work = tasks.create_task(self._answer(lambda reply: reply(scope, receive, send)))
            # The body has been read, so the next event is the connection's or the reply's end.
            watch = tasks.create_task(_await(receive))
            watch.add_done_callback(lambda _: work.cancel())
            work.add_done_callback(lambda _: watch.cancel())

    async def _answer(self, respond: Callable[[Response], Awaitable[None]]) -> None:
        try:
            async with self._submitted() as answers:
                if self._body.stream:
                    await self._stream(answers)
                    return
                whole = [await answer.whole() for answer in answers]
            await respond(await asyncio.to_thread(self._whole_reply, answers, whole))
        except RequestError as error:
            refusal = requests.renamed(error, self._body)
            if self._has_begun:
                await self._event(http_errors.body(refusal), is_last=True)
            else:
                await respond(http_errors.response(refusal))

    @asynccontextmanager
    async def _submitted(self) -> AsyncIterator[list[Answer]]:
        arrival = time.monotonic()
        checks.at_most("prompt", self._messages, self._engine.config.max_queue, "prompts")
        checked = [await self._check(index) for index in range(len(self._messages))]
        async with AsyncExitStack() as stack:
            submit = self._engine.submit
            answers = [await stack.enter_async_context(submit(each, arrival)) for each in checked]
            for answer in answers:
                if answer.error:
                    raise answer.error
            yield answers

    async def _check(self, index: int) -> Request:
        try:
            return await self._validator.generate(self._messages[index])
        except RequestError as error:
            if len(self._messages) == 1:
                raise
            raise RequestError(
                error.reason, f"{error.message} (prompt {index})", error.field
            ) from None

    def _whole_reply(self, answers: list[Answer], whole: list[pb.GenerateResponse]) -> Response:
        writer = self._writer(answers)
        choices = (c for prompt, each in enumerate(whole) for c in writer.choices(prompt, each))
        return JSONResponse(writer.envelope(whole[0], choices) | {"usage": replies.usage(answers)})

    async def _stream(self, answers: list[Answer]) -> None:
        writer, options = self._writer(answers), self._body.stream_options
        last: pb.StreamGenerateResponse

        async def relay(prompt: int) -> None:
            nonlocal last
            async for message in answers[prompt].stream():
                last = message
                for choice in writer.choices(prompt, message):
                    chunk = writer.envelope(message, [choice])
                    if options.include_usage:
                        is_wanted = options.continuous_usage_stats
                        chunk["usage"] = replies.usage(answers) if is_wanted else None
                    await self._event(chunk)

        try:
            async with asyncio.TaskGroup() as tasks:
                for prompt in range(len(answers)):
                    tasks.create_task(relay(prompt))
        except* RequestError as failures:
            failure = failures.exceptions[0]
        else:
            if options.include_usage:
                await self._event(writer.envelope(last, []) | {"usage": replies.usage(answers)})
            await self._event("[DONE]", is_last=True)
            return
        raise failure

    async def _event(self, data: replies.Json | str, *, is_last: bool = False) -> None:
        if not self._has_begun:  # only now, so that a refusal can still have its own status
            self._has_begun = True
            start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            await self._send(start)
        text = data if isinstance(data, str) else json.dumps(data, separators=(",", ":"))
        part = {"body": f"data: {text}\n\n".encode(), "more_body": not is_last}
        await self._send({"type": "http.response.body", **part})

    def _writer(self, answers: list[Answer]) -> replies.Writer:
        key = answers[0].request.key  # as in the logs
        if isinstance(self._body, ChatBody):
            return replies.ChatWriter(key, self._body)
        echoes, bytes_of = [""] * len(answers), self._engine.model.tokenizer.vocabulary.bytes_of
        if self._body.echo:
            echoes = [
                each.prompt or b"".join(map(bytes_of, each.token_ids.ids)).decode(errors="replace")
                for each in self._messages
            ]
        return replies.CompletionWriter(key, self._body, echoes)


async def _await(receive: Receive) -> None:
    await receive()
