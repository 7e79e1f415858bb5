"""The one door for requests: what passes here cannot fail another caller's request."""

import asyncio
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from google.protobuf.json_format import MessageToDict

from octavo_common.protos.generation_pb2 import Chat, GenerateRequest, TokenizeRequest
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import Reason, RequestError, invalid
from octavo_scheduler.frontend.model import ServedModel
from octavo_scheduler.frontend.validation import checks
from octavo_scheduler.frontend.validation.params import params_of
from octavo_scheduler.request import Request

_LARGE_TEXT_BYTES = 64 << 10
_TOKENIZE_AT_LEAST = 1 << 18  # tokens: callers count those of texts too long for the context
_MAX_BACKLOG_BYTES = 32 << 20  # some tens of seconds of tokenizing


class TokenizerQueue:
    """One tokenizing thread, which keeps arrivals in order and bounds its backlog."""

    def __init__(self) -> None:
        self._thread, self._backlog = ThreadPoolExecutor(1, "tokenize"), 0

    async def run(self, size: int, encode: Callable[[], list[int]]) -> list[int]:
        if self._backlog + size > _MAX_BACKLOG_BYTES:
            raise RequestError(Reason.QUEUE_FULL, "too much text is waiting to be tokenized")
        self._backlog += size
        try:
            return await asyncio.wrap_future(self._thread.submit(encode))
        finally:
            self._backlog -= size


class Validator:
    def __init__(self, model: ServedModel, config: SchedulerConfig) -> None:
        self._model, self._max_num_seqs = model, config.max_num_seqs
        self._small_texts, self._large_texts = (
            TokenizerQueue(),
            TokenizerQueue(),
        )  # so a large one delays few

    async def generate(self, message: GenerateRequest) -> Request:
        self.check_model(message.model)
        params = params_of(message, self._model, self._max_num_seqs)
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
        self.check_model(message.model)
        if message.WhichOneof("input") is None:
            raise invalid("input", "set prompt or chat")
        return await self._tokenize(message, max(self._model.spec.max_len, _TOKENIZE_AT_LEAST))

    def check_model(self, name: str) -> None:
        if name and name != self._model.name:
            message = f"this server has {self._model.name}, not {name[:200]}"
            raise RequestError(Reason.MODEL_NOT_FOUND, message, "model")

    async def _tokenize(
        self, message: GenerateRequest | TokenizeRequest, max_len: int
    ) -> list[int]:
        size = message.ByteSize()
        queue = self._large_texts if size > _LARGE_TEXT_BYTES else self._small_texts
        return await queue.run(size, lambda: self._encode(message, max_len))

    def _encode(self, message: GenerateRequest | TokenizeRequest, max_len: int) -> list[int]:
        tokenizer, is_chat = self._model.tokenizer, message.HasField("chat")
        text = self._render(message.chat) if is_chat else message.prompt
        if tokenizer.far_exceeds(text, max_len):
            raise RequestError(
                Reason.CONTEXT_LENGTH_EXCEEDED,
                f"has {len(text)} characters, which make more than the limit of {max_len} tokens",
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
