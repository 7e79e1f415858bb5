"""The sync and async Python clients. They import neither torch nor transformers."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, Unpack

import grpc

from octavo.connection import DEFAULT_ADDRESS, Metadata, TlsConfig, bearer, headers, open_channel
from octavo.errors import Error, translated
from octavo.replies import ModelInfo, Reply, model_info_of, reply_of
from octavo.requests import (
    Conversation,
    Options,
    Prompt,
    for_chat,
    for_detokenizing,
    for_prompt,
    for_tokenizing,
)
from octavo.resuming import StreamState
from octavo.retries import RETRY_SECONDS, Attempts, Patience
from octavo_common.protos import generation_pb2 as pb
from octavo_common.protos.generation_pb2_grpc import GenerationServiceStub


class _Connection:
    """The gRPC channel and call settings that `Client` and `AsyncClient` have in common."""

    _library: Any  # grpc or grpc.aio
    _event_type: Any

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool = False,
        ca_file: str | Path | None = None,
        timeout: float | None = None,
        retry_for: float = RETRY_SECONDS,
    ) -> None:
        """Opens a channel to `address`, which is a gRPC HOST:PORT.

        `ca_file` implies `tls`. `timeout` is the default for every call, in seconds. A call goes on
        through outages and full queues until its timeout, or without one for `retry_for` seconds.
        """
        self.address = address
        self._timeout = timeout
        self._patience = Patience(retry_for)
        self._closed: Any = self._event_type()
        self._metadata = bearer(api_key)
        security = TlsConfig(tls, Path(ca_file) if ca_file else None)
        self._channel: Any = open_channel(address, security, self._library)
        self._service: Any = GenerationServiceStub(self._channel)

    def _prepare(self, timeout: float | None, metadata: Metadata | None) -> tuple[Attempts, Any]:
        """A call's attempts, and its metadata in gRPC's form."""
        attempts = Attempts(self._patience, self._timeout if timeout is None else timeout)
        return attempts, (*self._metadata, *headers(metadata or {}))


class Client(_Connection):
    """A blocking gRPC client. It is thread-safe, and a failed call raises `octavo.Error`."""

    _library = grpc
    _event_type = threading.Event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self,
        prompt: Prompt,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """Completes a prompt, which is a string or a list of token ids."""
        return self.send(for_prompt(prompt, options), timeout, metadata)

    def chat(
        self,
        messages: Conversation,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """Answers a conversation, using the model's chat template."""
        return self.send(for_chat(messages, options), timeout, metadata)

    def stream(
        self,
        prompt: Prompt,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[Options],
    ) -> Generator[Reply, None, None]:
        """Streams the output of `generate`. Closing or dropping the stream cancels the request."""
        return self._stream(for_prompt(prompt, options), timeout, metadata)

    def stream_chat(
        self,
        messages: Conversation,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[Options],
    ) -> Generator[Reply, None, None]:
        """Streams the output of `chat`. Closing or dropping the stream cancels the request."""
        return self._stream(for_chat(messages, options), timeout, metadata)

    def send(
        self,
        request: pb.GenerateRequest,
        timeout: float | None = None,
        metadata: Metadata | None = None,
    ) -> Reply:
        """Sends a `GenerateRequest` message, and returns the whole reply."""
        return reply_of(self._call(self._service.Generate, request, timeout, metadata))

    def tokenize(
        self, text: Conversation, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[int]:
        """Returns the token ids of a string, or of messages with the chat template applied."""
        request = for_tokenizing(text, options)
        return list(self._call(self._service.Tokenize, request, timeout).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """Returns the text that the tokens spell, special tokens included."""
        request = for_detokenizing(token_ids)
        return str(self._call(self._service.Detokenize, request, timeout).text)

    def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        return model_info_of(self._call(self._service.GetModel, pb.GetModelRequest(), timeout))

    def close(self) -> None:
        """Closes the channel, which cancels any calls in progress."""
        self._closed.set()
        self._channel.close()

    def _call(
        self, method: Any, request: Any, timeout: float | None, metadata: Metadata | None = None
    ) -> Any:
        attempts, sent = self._prepare(timeout, metadata)
        while True:
            try:
                with translated(self.address):
                    reply = method(request, timeout=attempts.begin(), metadata=sent)
            except Error as error:
                self._pause(attempts.delay_after(error), error)
            else:
                attempts.note_progress()
                return reply

    def _stream(
        self, request: pb.GenerateRequest, timeout: float | None, metadata: Metadata | None
    ) -> Generator[Reply, None, None]:
        attempts, sent = self._prepare(timeout, metadata)
        state = StreamState(request)
        while True:
            call = self._service.StreamGenerate(
                state.next_request(), timeout=attempts.begin(), metadata=sent
            )
            try:
                with translated(self.address):
                    for message in call:
                        attempts.note_progress()
                        yield state.take(message)
                return
            except Error as error:
                if not state.goes_on_after(error):
                    return
                self._pause(attempts.delay_after(error), error)
            finally:
                call.cancel()

    def _pause(self, seconds: float, error: Error) -> None:
        if self._closed.wait(seconds):
            raise error


class AsyncClient(_Connection):
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    _library = grpc.aio
    _event_type = asyncio.Event

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def generate(
        self,
        prompt: Prompt,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """Completes a prompt, which is a string or a list of token ids."""
        return await self.send(for_prompt(prompt, options), timeout, metadata)

    async def chat(
        self,
        messages: Conversation,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """Answers a conversation, using the model's chat template."""
        return await self.send(for_chat(messages, options), timeout, metadata)

    def stream(
        self,
        prompt: Prompt,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Reply, None]:
        """Streams the output of `generate`. Closing or dropping the stream cancels the request."""
        return self._stream(for_prompt(prompt, options), timeout, metadata)

    def stream_chat(
        self,
        messages: Conversation,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Reply, None]:
        """Streams the output of `chat`. Closing or dropping the stream cancels the request."""
        return self._stream(for_chat(messages, options), timeout, metadata)

    async def send(
        self,
        request: pb.GenerateRequest,
        timeout: float | None = None,
        metadata: Metadata | None = None,
    ) -> Reply:
        """Sends a `GenerateRequest` message, and returns the whole reply."""
        return reply_of(await self._call(self._service.Generate, request, timeout, metadata))

    async def tokenize(
        self, text: Conversation, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[int]:
        """Returns the token ids of a string, or of messages with the chat template applied."""
        request = for_tokenizing(text, options)
        return list((await self._call(self._service.Tokenize, request, timeout)).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """Returns the text that the tokens spell, special tokens included."""
        request = for_detokenizing(token_ids)
        return str((await self._call(self._service.Detokenize, request, timeout)).text)

    async def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        request = pb.GetModelRequest()
        return model_info_of(await self._call(self._service.GetModel, request, timeout))

    async def close(self) -> None:
        """Closes the channel, which cancels any calls in progress."""
        self._closed.set()
        await self._channel.close()

    async def _call(
        self, method: Any, request: Any, timeout: float | None, metadata: Metadata | None = None
    ) -> Any:
        attempts, sent = self._prepare(timeout, metadata)
        while True:
            try:
                with translated(self.address):
                    reply = await method(request, timeout=attempts.begin(), metadata=sent)
            except Error as error:
                await self._pause(attempts.delay_after(error), error)
            else:
                attempts.note_progress()
                return reply

    async def _stream(
        self, request: pb.GenerateRequest, timeout: float | None, metadata: Metadata | None
    ) -> AsyncGenerator[Reply, None]:
        attempts, sent = self._prepare(timeout, metadata)
        state = StreamState(request)
        while True:
            call = self._service.StreamGenerate(
                state.next_request(), timeout=attempts.begin(), metadata=sent
            )
            try:
                with translated(self.address):
                    async for message in call:
                        attempts.note_progress()
                        yield state.take(message)
                return
            except Error as error:
                if not state.goes_on_after(error):
                    return
                await self._pause(attempts.delay_after(error), error)
            finally:
                call.cancel()

    async def _pause(self, seconds: float, error: Error) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._closed.wait(), seconds)
        if self._closed.is_set():
            raise error
