"""The one door for requests: what passes here cannot fail another caller's request."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor

from google.protobuf.json_format import MessageToDict

from octavo_common.protos.generation_pb2 import Chat, GenerateRequest, TokenizeRequest
from octavo_scheduler.api import checks, decoding
from octavo_scheduler.errors import Reason, RequestError, invalid
from octavo_scheduler.model import ServedModel
from octavo_scheduler.request import Request

MAX_MESSAGE_BYTES = 8 << 20

_LARGE_TEXT_BYTES = 64 << 10


class Validator:
    def __init__(self, model: ServedModel, max_num_seqs: int) -> None:
        self._model, self._max_num_seqs = model, max_num_seqs
        # One thread keeps arrivals in order. Large texts get their own, so they delay no others.
        self._small_texts = ThreadPoolExecutor(1, "tokenize")
        self._large_texts = ThreadPoolExecutor(1, "tokenize-large")

    async def generate(self, message: GenerateRequest) -> Request:
        self._check_envelope(message)
        params = decoding.params_of(message, self._model, self._max_num_seqs)
        field, max_len = message.WhichOneof("input"), self._model.spec.max_len
        if field is None:
            raise invalid("input", "set one of prompt, token_ids and chat")
        if field == "token_ids":
            prompt = list(message.token_ids.ids)
        else:
            prompt = await self._tokenize(message, max_len)
        if not prompt:
            raise invalid(field, "has no tokens")
        request = Request(
            key=uuid.uuid4().hex,
            correlation_id=message.correlation_id,
            input_field=field,
            prompt=prompt,
            params=params,
            max_tokens_is_stated=message.stopping.HasField("max_tokens"),
            stop_strings=tuple(message.stopping.stop),
        ).fitted_to(max_len)
        checks.token_ids(field, prompt, self._model.spec.vocab_size)
        return request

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
