"""The two kinds of server that can be loaded: Octavo over gRPC, and any with OpenAI's API."""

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

Settings = Mapping[str, Any]  # for sampling, under the names that both APIs use
Heard = Callable[[], None] | None  # called for each piece of a stream; None asks for no stream

_CONNECT_SECONDS = 30


class Server(Protocol):
    model: str
    vocab_size: int
    max_len: int | None

    async def tokenize(self, text: str) -> list[int]: ...

    async def run(self, job: Job, settings: Settings, heard: Heard) -> int:
        """Gives the number of tokens generated, or raises `Error`."""


class _Octavo:
    def __init__(
        self, address: str, service: Any, metadata: object, info: pb.GetModelResponse
    ) -> None:
        self._address, self._service, self._metadata = address, service, metadata
        self.model, self.vocab_size = info.model, info.vocab_size
        self.max_len: int | None = info.max_model_len

    async def tokenize(self, text: str) -> list[int]:
        with translated(self._address):
            request = pb.TokenizeRequest(prompt=text)
            return list((await self._service.Tokenize(request, metadata=self._metadata)).token_ids)

    async def run(self, job: Job, settings: Settings, heard: Heard) -> int:
        request = for_prompt(job.prompt, _fields(job, settings))
        with translated(self._address):
            if heard:
                async for reply in self._service.StreamGenerate(request, metadata=self._metadata):
                    heard()
                    usage = reply.usage
            else:
                usage = (await self._service.Generate(request, metadata=self._metadata)).usage
        return int(usage.completion_tokens)


class _OpenAi:
    def __init__(self, url: str, http: aiohttp.ClientSession, tokenizer: str | None) -> None:
        self._url, self._http, self._tokenizer_name = url, http, tokenizer
        self.model, self.vocab_size = "", VOCAB_SIZE
        self.max_len: int | None = None

    async def choose_model(self, name: str | None) -> None:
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

    async def run(self, job: Job, settings: Settings, heard: Heard) -> int:
        body = {"model": self.model, "prompt": job.prompt, **_fields(job, settings)}
        if heard:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with self._call("POST", "completions", json=body) as reply:
            if not heard:
                return int(json.loads(await reply.read())["usage"]["completion_tokens"])
            return await self._read_stream(reply, heard)

    async def _read_stream(self, reply: aiohttp.ClientResponse, heard: Callable[[], None]) -> int:
        """Without usage from the server, each piece of text counts as a token."""
        num_pieces, usage, has_finished = 0, None, False
        async for line in reply.content:
            if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                continue
            if error := (chunk := json.loads(data)).get("error"):
                raise Error(f"{self._url}: {error}")
            for choice in chunk.get("choices") or ():
                has_finished = has_finished or bool(choice.get("finish_reason"))
                if choice.get("text"):
                    num_pieces += 1
                    heard()
            usage = chunk.get("usage") or usage
        if not has_finished:
            raise Error(f"{self._url}: the stream ended before its answer did")
        return int(usage["completion_tokens"]) if usage else num_pieces

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer  # slow, and only a file's texts need it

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
        url = f"{self._url}/{path}"
        limit = aiohttp.ClientTimeout(timeout, sock_connect=_CONNECT_SECONDS)
        try:
            async with self._http.request(method, url, timeout=limit, **body) as reply:
                if reply.status != 200:
                    said = " ".join((await reply.text(errors="replace")).split())[:300]
                    raise Error(f"{url}: HTTP {reply.status}: {said}")
                yield reply
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Error(f"{url}: {str(error) or 'no answer'}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Error(f"{url} does not answer as OpenAI's API does: {error!r}") from error


@asynccontextmanager
async def octavo(
    address: str, key: str | None = None, security: TlsConfig | None = None
) -> AsyncIterator[Server]:
    async with open_channel(address, security, grpc.aio) as channel:
        service: Any = GenerationServiceStub(channel)
        with translated(address):
            info = await service.GetModel(
                pb.GetModelRequest(), metadata=bearer(key), timeout=_CONNECT_SECONDS
            )
        yield _Octavo(address, service, bearer(key), info)


@asynccontextmanager
async def openai(
    url: str,
    key: str | None = None,
    ca_file: Path | None = None,
    model: str | None = None,
    tokenizer: str | None = None,
) -> AsyncIterator[Server]:
    if not url.startswith(("http://", "https://")):
        raise FatalError(f"--url is such as http://127.0.0.1:8000/v1, and not {url}")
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
    return {"max_tokens": job.max_tokens, "ignore_eos": True, "temperature": 0, **settings}
