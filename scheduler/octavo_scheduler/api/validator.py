"""The one door for requests: what passes here cannot fail another caller's request."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor

from google.protobuf.json_format import MessageToDict

from octavo_common.protos.generation_pb2 import Chat, GenerateRequest, Stopping, TokenizeRequest
from octavo_scheduler.api import checks, sampling
from octavo_scheduler.core.params import Params
from octavo_scheduler.errors import Reason, RequestError, invalid
from octavo_scheduler.model import ServedModel
from octavo_scheduler.request import Request, check_prompt_length

MAX_MESSAGE_BYTES = 8 << 20
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_TOP_LOGPROBS = 20
MAX_CORRELATION_ID_LENGTH = 256

_LARGE_TEXT_BYTES = 64 << 10


class Validator:
    def __init__(self, model: ServedModel) -> None:
        self._model, self._vocab_size = model, model.spec.vocab_size
        # One thread keeps arrivals in order. Large texts get their own, so they delay no others.
        self._small_texts = ThreadPoolExecutor(1, "tokenize")
        self._large_texts = ThreadPoolExecutor(1, "tokenize-large")

    async def generate(self, message: GenerateRequest) -> Request:
        self._check_envelope(message)
        checks.at_most(
            "correlation_id", message.correlation_id, MAX_CORRELATION_ID_LENGTH, "characters"
        )
        params = self._params(message)
        field, max_len = message.WhichOneof("input"), self._model.spec.max_len
        if field is None:
            raise invalid("input", "set one of prompt, token_ids and chat")
        if field == "token_ids":
            check_prompt_length(field, len(message.token_ids.ids), max_len)
            prompt = list(message.token_ids.ids)
        else:
            prompt = await self._tokenize(message, max_len)
            check_prompt_length(field, len(prompt), max_len)
        if not prompt:
            raise invalid(field, "has no tokens")
        checks.token_ids(field, prompt, self._vocab_size)
        return Request(
            key=uuid.uuid4().hex,
            correlation_id=message.correlation_id,
            input_field=field,
            prompt=prompt,
            params=params,
            max_tokens_is_stated=message.stopping.HasField("max_tokens"),
            stop_strings=tuple(message.stopping.stop),
        ).fitted_to(max_len)

    async def tokenize(self, message: TokenizeRequest) -> list[int]:
        self._check_envelope(message)
        if message.WhichOneof("input") is None:
            raise invalid("input", "set prompt or chat")
        return await self._tokenize(message, max_len=None)

    def _check_envelope(self, message: GenerateRequest | TokenizeRequest) -> None:
        checks.no_unknown_fields(message)
        if message.model and message.model != self._model.name:
            raise RequestError(
                Reason.MODEL_NOT_FOUND,
                f"this server has {self._model.name}, not {message.model[:200]}",
                "model",
            )

    def _params(self, message: GenerateRequest) -> Params:
        stopping = message.stopping
        max_tokens = stopping.max_tokens if stopping.HasField("max_tokens") else 2**31 - 1
        checks.in_range("stopping.max_tokens", max_tokens, 1, 2**31 - 1)
        checks.in_range("stopping.min_tokens", stopping.min_tokens, 0, max_tokens)
        checks.at_most("stopping.stop", stopping.stop, MAX_STOP_STRINGS, "strings")
        for stop in stopping.stop:
            if not stop:
                raise invalid("stopping.stop", "holds an empty string")
            checks.at_most("stopping.stop", stop, MAX_STOP_STRING_LENGTH, "characters in a string")
        most_logprobs = min(MAX_TOP_LOGPROBS, self._vocab_size)
        checks.in_range("top_logprobs", message.top_logprobs, 0, most_logprobs)
        if message.top_logprobs and not message.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        return Params(
            max_tokens=max_tokens,
            min_tokens=stopping.min_tokens,
            stop_ids=self._stop_ids(stopping),
            sampling=sampling.resolve(
                message.sampling, self._model.default_sampling, self._vocab_size
            ),
            top_logprobs=message.top_logprobs if message.logprobs else None,
        )

    def _stop_ids(self, stopping: Stopping) -> frozenset[int]:
        field = "stopping.stop_token_ids"
        checks.at_most(field, stopping.stop_token_ids, MAX_STOP_TOKEN_IDS, "ids")
        checks.token_ids(field, stopping.stop_token_ids, self._vocab_size)
        ids = frozenset(stopping.stop_token_ids)
        if not stopping.ignore_eos:
            ids |= self._model.eos_token_ids
        if stopping.min_tokens and len(ids) == self._vocab_size:
            raise invalid(field, "with min_tokens, leaves no token to choose")
        return ids

    async def _tokenize(
        self, message: GenerateRequest | TokenizeRequest, max_len: int | None
    ) -> list[int]:
        thread = self._large_texts if message.ByteSize() > _LARGE_TEXT_BYTES else self._small_texts
        return await asyncio.wrap_future(thread.submit(self._encode, message, max_len))

    def _encode(self, message: GenerateRequest | TokenizeRequest, max_len: int | None) -> list[int]:
        tokenizer, is_chat = self._model.tokenizer, message.HasField("chat")
        text = self._render(message.chat) if is_chat else message.prompt
        if max_len and len(text) > max_len * tokenizer.longest_token:
            raise RequestError(
                Reason.CONTEXT_LENGTH_EXCEEDED,
                f"has {len(text)} characters, more than fit in the context of {max_len} tokens",
                "chat" if is_chat else "prompt",
            )
        # A template writes its own special tokens: adding them again would double the BOS.
        return tokenizer.encode(text, add_special_tokens=not is_chat)

    def _render(self, chat: Chat) -> str:
        if not chat.messages:
            raise invalid("chat.messages", "is empty")
        if not all(message.role for message in chat.messages):
            raise invalid("chat.messages", "each message needs a role")
        try:
            variables = MessageToDict(chat.template_kwargs)
        except ValueError as error:
            raise invalid("chat.template_kwargs", "holds a number that is not finite") from error
        messages = [{"role": message.role, "content": message.content} for message in chat.messages]
        return self._model.tokenizer.render(messages, variables)
