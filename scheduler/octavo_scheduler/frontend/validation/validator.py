"""Checks and tokenizes requests. One that passes cannot make another caller's request fail."""

import asyncio
import uuid
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from google.protobuf.json_format import MessageToDict

from octavo_common.protos.generation_pb2 import Chat, GenerateRequest, TokenizeRequest
from octavo_scheduler.block_hashes import extend_hashes
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import Reason, RequestError, invalid
from octavo_scheduler.frontend.model import ServedModel
from octavo_scheduler.frontend.pacer import Pacer, Work
from octavo_scheduler.frontend.request import TextRequest
from octavo_scheduler.frontend.validation import checks
from octavo_scheduler.frontend.validation.params import params_of
from octavo_scheduler.request import Request, prompt_too_long

_LARGE_TEXT_BYTES = 64 << 10
_TOKENIZE_AT_LEAST = 1 << 18  # tokens; callers use Tokenize on texts too long for the context
_MAX_BACKLOG_BYTES = 32 << 20  # some tens of seconds of tokenizing


class TokenizerQueue:
    """One tokenizing thread, which keeps arrivals in order and bounds its backlog."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "tokenize")
        self._backlog_bytes = 0

    async def run(self, size: int, encode: Callable[[], list[int]]) -> list[int]:
        if self._backlog_bytes + size > _MAX_BACKLOG_BYTES:
            raise RequestError(Reason.QUEUE_FULL, "too much text is waiting to be tokenized")
        self._backlog_bytes += size
        try:
            return await asyncio.wrap_future(self._thread.submit(encode))
        finally:
            self._backlog_bytes -= size


class Validator:
    """Turns a caller's message into a request, or raises an error that names the field at fault.

    Both APIs use it, since OpenAI's bodies are first translated into gRPC's messages.
    """

    def __init__(self, model: ServedModel, config: SchedulerConfig, pacer: Pacer) -> None:
        self._model = model
        self._config = config
        self._pacer = pacer
        # Two queues, so that small texts never wait behind a large one.
        self._small_texts = TokenizerQueue()
        self._large_texts = TokenizerQueue()

    async def generate(self, message: GenerateRequest, arrival: float) -> TextRequest:
        await self._pacer.wait(Work.START_OR_END)
        self.check_model(message.model)
        params = params_of(message, self._model, self._config.max_num_seqs)
        field = message.WhichOneof("input")
        max_len = self._model.spec.max_len
        if field is None:
            raise invalid("input", "set one of prompt, token_ids and chat")
        is_text = field != "token_ids"
        ids = await self._tokenize(message, max_len) if is_text else message.token_ids.ids
        if not ids:
            raise invalid(field, "has no tokens")
        if len(ids) > max_len:  # before anything is done for each token
            raise prompt_too_long(field, len(ids), max_len)
        prompt = array("i", ids[:])
        hashes = extend_hashes([], prompt, len(prompt), self._config.block_size, params.cache_salt)
        request = Request(
            id=uuid.uuid4().hex,
            arrival=arrival,
            prompt=prompt,
            prompt_hashes=hashes,
            params=params,
            input_field=field,
            max_tokens_is_stated=message.stopping.HasField("max_tokens"),
        ).fitted_to(max_len)
        checks.token_ids(field, prompt, self._model.spec.vocab_size)
        return TextRequest(request, message.correlation_id, tuple(message.stopping.stop))

    async def tokenize(self, message: TokenizeRequest) -> list[int]:
        self.check_model(message.model)
        if message.WhichOneof("input") is None:
            raise invalid("input", "set prompt or chat")
        return await self._tokenize(message, max(self._model.spec.max_len, _TOKENIZE_AT_LEAST))

    def check_model(self, name: str) -> None:
        served = self._config.served_names
        if name and name not in served:
            message = f"this server has {' and '.join(served)}, not {name[:200]}"
            raise RequestError(Reason.MODEL_NOT_FOUND, message, "model")

    async def _tokenize(
        self, message: GenerateRequest | TokenizeRequest, max_len: int
    ) -> list[int]:
        size = message.ByteSize()
        queue = self._large_texts if size > _LARGE_TEXT_BYTES else self._small_texts
        return await queue.run(size, lambda: self._encode(message, max_len))

    def _encode(self, message: GenerateRequest | TokenizeRequest, max_len: int) -> list[int]:
        tokenizer = self._model.tokenizer
        is_chat = message.HasField("chat")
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
