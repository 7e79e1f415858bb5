"""The benchmark's clients: one for Octavo's gRPC API, and one for OpenAI-compatible servers."""

import json
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import aiohttp
import grpc

from octavo.bench.loads import VOCAB_SIZE, Job
from octavo.connection import TlsConfig, bearer, open_channel
from octavo.errors import Error, translated
from octavo.requests import for_prompt
from octavo_common.errors import FatalError, first_line
from octavo_common.protos import generation_pb2 as pb
from octavo_common.protos.generation_pb2_grpc import GenerationServiceStub

Settings = Mapping[str, Any]  # sampling parameters, which both APIs name alike
OnChunk = Callable[[], None] | None  # called for each streamed chunk; None turns streaming off

_CONNECT_SECONDS = 30


class Server(Protocol):
    """What the benchmark needs from the server under test."""

    model: str
    vocab_size: int
    max_len: int | None

    async def tokenize(self, text: str) -> list[int]: ...

    async def run(self, job: Job, settings: Settings, on_chunk: OnChunk) -> int:
        """Runs one request, and returns how many tokens it generated. Raises `Error` on failure."""


class _Octavo:
    """A `Server` called over Octavo's gRPC API."""

    def __init__(
        self, address: str, service: Any, metadata: object, info: pb.GetModelResponse, model: str
    ) -> None:
        self._address = address
        self._service = service
        self._metadata = metadata
        self.model = model
        self.vocab_size = info.vocab_size
        self.max_len: int | None = info.max_model_len

    async def tokenize(self, text: str) -> list[int]:
        with translated(self._address):
            request = pb.TokenizeRequest(prompt=text)
            return list((await self._service.Tokenize(request, metadata=self._metadata)).token_ids)

    async def run(self, job: Job, settings: Settings, on_chunk: OnChunk) -> int:
        request = for_prompt(job.prompt, _fields(job, settings) | {"model": self.model})
        with translated(self._address):
            if on_chunk:
                async for reply in self._service.StreamGenerate(request, metadata=self._metadata):
                    on_chunk()
                    usage = reply.usage
            else:
                usage = (await self._service.Generate(request, metadata=self._metadata)).usage
        return int(usage.completion_tokens)


class _OpenAi:
    """A `Server` called over OpenAI's completions API."""

    def __init__(self, url: str, http: aiohttp.ClientSession, tokenizer: str | None) -> None:
        self._url = url
        self._http = http
        self._tokenizer_name = tokenizer
        self.model = ""
        self.vocab_size = VOCAB_SIZE
        self.max_len: int | None = None

    async def choose_model(self, name: str | None) -> None:
        """Selects the model `name`, or else the first that the server lists."""
        try:
            async with self._call("GET", "models", timeout=_CONNECT_SECONDS) as reply:
                served = {each["id"]: each for each in json.loads(await reply.read())["data"]}
        except Error:
            if not name:
                raise
            served = {}
        self.model = name or next(iter(served), "")
        self.max_len = served.get(self.model, {}).get("max_model_len")

    async def tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, verbose=False))

    async def run(self, job: Job, settings: Settings, on_chunk: OnChunk) -> int:
        body = {"model": self.model, "prompt": job.prompt, **_fields(job, settings)}
        if on_chunk:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with self._call("POST", "completions", json=body) as reply:
            if not on_chunk:
                return int(json.loads(await reply.read())["usage"]["completion_tokens"])
            return await self._read_stream(reply, on_chunk)

    async def _read_stream(
        self, reply: aiohttp.ClientResponse, on_chunk: Callable[[], None]
    ) -> int:
        """Reads server-sent events, and returns the number of output tokens.

        If the server reports no usage, each chunk of text counts as one token.
        """
        num_chunks = 0
        usage = None
        has_finished = False
        async for line in reply.content:
            if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                continue
            if error := (chunk := json.loads(data)).get("error"):
                raise Error(f"{self._url}: {error}")
            for choice in chunk.get("choices") or ():
                has_finished = has_finished or bool(choice.get("finish_reason"))
                if choice.get("text"):
                    num_chunks += 1
                    on_chunk()
            usage = chunk.get("usage") or usage
        if not has_finished:
            raise Error(f"{self._url}: the stream ended before its answer did")
        return int(usage["completion_tokens"]) if usage else num_chunks

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer  # slow to import, and only --sharegpt needs it

        name = self._tokenizer_name or self.model
        try:
            return AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            message = f"no tokenizer for {name} ({first_line(error)}): name one with --tokenizer"
            raise FatalError(message) from error

    @asynccontextmanager
    async def _call(
        self, method: str, path: str, timeout: float | None = None, **body: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields an HTTP response. Network errors and malformed replies are raised as `Error`."""
        url = f"{self._url}/{path}"
        limit = aiohttp.ClientTimeout(timeout, sock_connect=_CONNECT_SECONDS)
        try:
            async with self._http.request(method, url, timeout=limit, **body) as reply:
                if reply.status != 200:
                    detail = " ".join((await reply.text(errors="replace")).split())[:300]
                    raise Error(f"{url}: HTTP {reply.status}: {detail}")
                yield reply
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Error(f"{url}: {str(error) or 'no answer'}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Error(f"{url} does not answer as OpenAI's API does: {error!r}") from error


@asynccontextmanager
async def octavo(
    address: str,
    key: str | None = None,
    security: TlsConfig | None = None,
    model: str | None = None,
) -> AsyncIterator[Server]:
    """Connects to an Octavo server over gRPC. `model` may name one of its adapters."""
    async with open_channel(address, security, grpc.aio) as channel:
        service: Any = GenerationServiceStub(channel)
        with translated(address):
            info = await service.GetModel(
                pb.GetModelRequest(), metadata=bearer(key), timeout=_CONNECT_SECONDS
            )
        yield _Octavo(address, service, bearer(key), info, model or info.model)


@asynccontextmanager
async def openai(
    url: str,
    key: str | None = None,
    ca_file: Path | None = None,
    model: str | None = None,
    tokenizer: str | None = None,
) -> AsyncIterator[Server]:
    """Connects to an OpenAI-compatible server. A URL with no path gets /v1."""
    if not url.startswith(("http://", "https://")):
        raise FatalError(f"--url must look like http://127.0.0.1:8000/v1, not {url}")
    url = url.rstrip("/")
    try:
        trust = ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError as error:
        raise FatalError(f"--ca-file {ca_file} holds no PEM certificate") from error
    connector = aiohttp.TCPConnector(limit=0, ssl=trust)
    async with aiohttp.ClientSession(connector=connector, headers=bearer(key)) as http:
        server = _OpenAi(url if url.count("/") > 2 else f"{url}/v1", http, tokenizer)
        await server.choose_model(model)
        yield server


def _fields(job: Job, settings: Settings) -> dict[str, Any]:
    """Returns a job's request options. `ignore_eos` makes it generate all of `max_tokens`."""
    return {"max_tokens": job.max_tokens, "ignore_eos": True, "temperature": 0, **settings}
