"""The sync and async Python clients. They import neither torch nor transformers."""

from collections.abc import AsyncGenerator, Generator, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import grpc

from octavo.connection import DEFAULT_ADDRESS, Metadata, TlsConfig, bearer, headers, open_channel
from octavo.errors import translated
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
from octavo_common.protos import generation_pb2 as pb
from octavo_common.protos.generation_pb2_grpc import GenerationServiceStub


class _Connection:
    """The gRPC channel and call settings that `Client` and `AsyncClient` have in common."""

    _library: Any  # grpc or grpc.aio

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool = False,
        ca_file: str | Path | None = None,
        timeout: float | None = None,
    ) -> None:
        """Opens a channel to `address`, which is a gRPC HOST:PORT.

        `ca_file` implies `tls`. `timeout` is the default for every call, in seconds.
        """
        self.address = address
        self._timeout = timeout
        self._metadata = bearer(api_key)
        security = TlsConfig(tls, Path(ca_file) if ca_file else None)
        self._channel: Any = open_channel(address, security, self._library)
        self._service: Any = GenerationServiceStub(self._channel)

    def _call_options(
        self, timeout: float | None, metadata: Metadata | None = None
    ) -> dict[str, Any]:
        timeout = self._timeout if timeout is None else timeout
        return {"timeout": timeout, "metadata": (*self._metadata, *headers(metadata or {}))}


class Client(_Connection):
    """A blocking gRPC client. It is thread-safe, and a failed call raises `octavo.Error`."""

    _library = grpc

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
        with translated(self.address):
            return reply_of(
                self._service.Generate(request, **self._call_options(timeout, metadata))
            )

    def tokenize(
        self, text: Conversation, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[int]:
        """Returns the token ids of a string, or of messages with the chat template applied."""
        request = for_tokenizing(text, options)
        with translated(self.address):
            reply = self._service.Tokenize(request, **self._call_options(timeout))
        return list(reply.token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """Returns the text that the tokens spell, special tokens included."""
        request = for_detokenizing(token_ids)
        with translated(self.address):
            reply = self._service.Detokenize(request, **self._call_options(timeout))
        return str(reply.text)

    def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        request = pb.GetModelRequest()
        with translated(self.address):
            return model_info_of(self._service.GetModel(request, **self._call_options(timeout)))

    def close(self) -> None:
        """Closes the channel, which cancels any calls in progress."""
        self._channel.close()

    def _stream(
        self, request: pb.GenerateRequest, timeout: float | None, metadata: Metadata | None
    ) -> Generator[Reply, None, None]:
        call = self._service.StreamGenerate(request, **self._call_options(timeout, metadata))
        try:
            with translated(self.address):
                for message in call:
                    yield reply_of(message)
        finally:
            call.cancel()


class AsyncClient(_Connection):
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    _library = grpc.aio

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
        with translated(self.address):
            return reply_of(
                await self._service.Generate(request, **self._call_options(timeout, metadata))
            )

    async def tokenize(
        self, text: Conversation, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[int]:
        """Returns the token ids of a string, or of messages with the chat template applied."""
        request = for_tokenizing(text, options)
        with translated(self.address):
            reply = await self._service.Tokenize(request, **self._call_options(timeout))
        return list(reply.token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """Returns the text that the tokens spell, special tokens included."""
        request = for_detokenizing(token_ids)
        with translated(self.address):
            reply = await self._service.Detokenize(request, **self._call_options(timeout))
        return str(reply.text)

    async def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        request = pb.GetModelRequest()
        with translated(self.address):
            return model_info_of(
                await self._service.GetModel(request, **self._call_options(timeout))
            )

    async def close(self) -> None:
        """Closes the channel, which cancels any calls in progress."""
        await self._channel.close()

    async def _stream(
        self, request: pb.GenerateRequest, timeout: float | None, metadata: Metadata | None
    ) -> AsyncGenerator[Reply, None]:
        call = self._service.StreamGenerate(request, **self._call_options(timeout, metadata))
        try:
            with translated(self.address):
                async for message in call:
                    yield reply_of(message)
        finally:
            call.cancel()
