"""Checks and tokenizes requests. A valid request cannot make another caller's request fail."""

import asyncio
import uuid
from array import array
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TypeVar

from google.protobuf.message import Message

from octavo_common.protos.generation_pb2 import DetokenizeRequest, GenerateRequest, TokenizeRequest
from octavo_scheduler.block_hashes import extend_hashes
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import Reason, RequestError, invalid
from octavo_scheduler.frontend.backlog import Backlog
from octavo_scheduler.frontend.model import ServedModel
from octavo_scheduler.frontend.pacer import Pacer, Work
from octavo_scheduler.frontend.request import Circumstances, TextRequest
from octavo_scheduler.frontend.validation import checks, resume
from octavo_scheduler.frontend.validation.grammar import grammar_of
from octavo_scheduler.frontend.validation.params import MAX_N, params_of
from octavo_scheduler.frontend.validation.prompt import Prompt, encode, needs_max_tokens
from octavo_scheduler.frontend.validation.text_options import text_options
from octavo_scheduler.frontend.validation.token_rules import may_have_rules, with_rules
from octavo_scheduler.messages import AdapterInfo
from octavo_scheduler.params import Adapter, AdapterChat, Grammar, Params
from octavo_scheduler.request import Request, prompt_too_long
from octavo_scheduler.teams import ANYONE, Team

T = TypeVar("T")

_LARGE_TEXT_BYTES = 64 << 10
_MANY_TURNS = 200  # some templates take quadratic time in the number of turns
_TOKENIZE_AT_LEAST = 1 << 18  # tokens; callers use Tokenize on texts too long for the context
_MAX_BACKLOG_BYTES = 32 << 20  # some tens of seconds of tokenizing


class TokenizerQueue:
    """One tokenizing thread, which keeps each team's arrivals in order and bounds its backlog."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "tokenize")
        self._backlog = Backlog(_MAX_BACKLOG_BYTES, "too much text is waiting to be tokenized")

    async def run(self, team: Team, size: int, work: Callable[[], T]) -> T:
        async with self._backlog.turn(team.name, size):
            return await asyncio.wrap_future(self._thread.submit(work))


class Validator:
    """Turns a caller's message into a request, or raises an error that names the field at fault.

    Every API uses it, since HTTP's bodies are first translated into gRPC's messages.
    """

    def __init__(
        self,
        model: ServedModel,
        config: SchedulerConfig,
        pacer: Pacer,
        adapters: Mapping[str, AdapterInfo],
    ) -> None:
        """`adapters` is a live view of the served adapters."""
        self._adapters = adapters
        self._model = model
        self._config = config
        self._pacer = pacer
        self._max_tokenized = max(model.spec.max_len, _TOKENIZE_AT_LEAST)
        # Two queues, so that small texts never wait behind a large one.
        self._small_texts = TokenizerQueue()
        self._large_texts = TokenizerQueue()

    async def generate(
        self, message: GenerateRequest, arrival: float, max_model_len: int, team: Team = ANYONE
    ) -> TextRequest:
        """`max_model_len` is what the workers can hold now: the limit for truncation and errors."""
        await self._pacer.wait(Work.START_OR_END)
        self.check_model(message.model, team)
        circumstances = Circumstances(max_model_len)
        if checkpoint := resume.checkpoint_of(message):
            then = min(checkpoint.max_model_len, self._model.spec.max_len)
            circumstances = Circumstances(then, checkpoint.local_time)
        model = self._model.with_end_of(self._chat_of(message.model))
        # A worker that chooses its own limit holds the widest request.
        params = params_of(message, model, self._config.max_num_seqs or MAX_N)
        info = self._adapters.get(message.model)
        adapter = Adapter(info.digest) if info else None
        params = replace(params, adapter=adapter, team=team.name, cache_scope=team.cache_scope)
        field = message.WhichOneof("input")
        max_len = self._model.spec.max_len
        if field is None:
            raise invalid("input", "set one of prompt, token_ids and chat")
        num_kept = _num_tokens_kept(message, params, circumstances.max_model_len)
        if field == "token_ids" and not message.HasField("constraint"):
            prompt, grammar = Prompt(message.token_ids.ids), None
        else:
            limit = self._max_tokenized if num_kept else circumstances.max_model_len
            prepare = partial(self._prepare, message, limit, circumstances.now)
            prompt, grammar = await self._in_thread(message, team, prepare)
        if is_truncated := 0 < num_kept < len(prompt.ids):
            kept = slice(num_kept) if message.truncation_side == "right" else slice(-num_kept, None)
            prompt = replace(prompt, ids=prompt.ids[kept], offsets=())
        if not prompt.ids:
            raise invalid(field, "has no tokens")
        if len(prompt.ids) > max_len:  # before anything is done for each token
            raise prompt_too_long(field, len(prompt.ids), max_model_len)
        ids = array("i", prompt.ids[:])
        checks.token_ids(field, ids, self._model.spec.vocab_size)
        if may_have_rules(message, model):
            add_rules = partial(with_rules, params, message, prompt, model)
            params = await self._in_thread(message, team, add_rules)
        hashes = extend_hashes(
            [], ids, len(ids), self._config.block_size, params.cache_root(len(ids))
        )
        request = Request(
            id=uuid.uuid4().hex,
            arrival=arrival,
            prompt=ids,
            prompt_hashes=hashes,
            params=replace(params, grammar=grammar) if grammar else params,
            input_field=field,
            max_tokens_is_stated=needs_max_tokens(message.stopping),
            adapter_name=message.model if adapter else "",
        )
        request = _fitted(request, max_len, max_model_len)
        valid = TextRequest(
            core=request,
            correlation_id=message.correlation_id,
            text=text_options(message, prompt, model),
            returns_prompt_ids=message.return_token_ids,
            returns_tokens_as_ids=message.return_tokens_as_token_ids,
            is_truncated=is_truncated,
            prompt_offsets=prompt.offsets,
            circumstances=circumstances,
        )
        if not checkpoint:
            return valid
        go_on = partial(resume.resumed, valid, message, checkpoint, model.spec.vocab_size)
        return await self._in_thread(message, team, go_on)

    async def tokenize(self, message: TokenizeRequest, team: Team = ANYONE) -> Sequence[int]:
        self.check_model(message.model, team)
        if message.WhichOneof("input") is None:
            raise invalid("input", "set prompt or chat")
        limit = self._max_tokenized
        chat = self._chat_of(message.model)
        work = partial(encode, message, self._model, chat, limit, datetime.now())
        return (await self._in_thread(message, team, work)).ids

    async def detokenize(self, message: DetokenizeRequest, team: Team = ANYONE) -> str:
        self.check_model(message.model, team)
        checks.at_most("token_ids", message.token_ids, self._max_tokenized, "tokens")
        vocabulary = self._model.tokenizer.vocabulary

        def decode() -> str:
            checks.token_ids("token_ids", message.token_ids, self._model.spec.vocab_size)
            text = vocabulary.text_of(message.token_ids)
            return text.removeprefix(" ") if vocabulary.strips_first_space else text

        return await self._in_thread(message, team, decode)

    def names_for(self, team: Team) -> list[str]:
        """The names that the team may use. Any of the model's own names allows them all."""
        served = self._config.served_names
        return [each for each in (*served, *self._adapters) if self._allows(team, each)]

    def check_model(self, name: str, team: Team) -> None:
        """A team cannot tell a name that it may not use from one that is not served."""
        served = self._config.served_names
        is_served = not name or name in served or name in self._adapters
        if is_served and self._allows(team, name or served[0]):
            return
        if team.models is None:
            others = " and its adapters" if self._adapters else ""
            offer = f"this server has {' and '.join(served)}{others}"
        else:
            offer = (
                f"this key may use {' and '.join(self.names_for(team)[:8]) or 'no served model'}"
            )
        raise RequestError(
            Reason.MODEL_NOT_FOUND, f"{offer}, not {name[:200] or served[0]}", "model"
        )

    def _allows(self, team: Team, name: str) -> bool:
        served = self._config.served_names
        return team.models is None or not team.models.isdisjoint(
            served if name in served else [name]
        )

    def _chat_of(self, name: str) -> AdapterChat:
        adapter = self._adapters.get(name)
        return adapter.chat if adapter else AdapterChat()

    async def _in_thread(self, message: Message, team: Team, work: Callable[[], T]) -> T:
        size = message.ByteSize()
        is_large = size > _LARGE_TEXT_BYTES or _num_turns(message) > _MANY_TURNS
        queue = self._large_texts if is_large else self._small_texts
        return await queue.run(team, size, work)

    def _prepare(
        self, message: GenerateRequest, max_len: int, now: datetime
    ) -> tuple[Prompt, Grammar | None]:
        if message.HasField("token_ids"):
            prompt = Prompt(message.token_ids.ids)
        else:
            prompt = encode(message, self._model, self._chat_of(message.model), max_len, now)
        return prompt, grammar_of(message, prompt.chat, prompt.syntax, self._model.end_id)


def _num_turns(message: Message) -> int:
    if isinstance(message, GenerateRequest | TokenizeRequest):
        return len(message.chat.messages)
    return 0


def _fitted(request: Request, model_max_len: int, max_model_len: int) -> Request:
    """Fits the request to the model's own limit. The scheduler then fits it to the KV caches.

    A refusal names the workers' limit, which for several choices only the scheduler knows.
    """
    try:
        return request.fitted_to(model_max_len)
    except RequestError:
        return request.fitted_to(max_model_len) if request.params.width == 1 else request


def _num_tokens_kept(message: GenerateRequest, params: Params, max_model_len: int) -> int:
    """How many of the prompt's tokens `truncate_prompt_tokens` keeps. 0 if it is unset."""
    if not message.HasField("truncate_prompt_tokens"):
        return 0
    if message.truncate_prompt_tokens == -1:
        is_stated = needs_max_tokens(message.stopping)
        answer = params.max_tokens if is_stated else max(1, params.min_tokens)
        return max(1, max_model_len - answer)
    if message.truncate_prompt_tokens < 1:
        raise invalid("truncate_prompt_tokens", "must be at least 1, or -1")
    return message.truncate_prompt_tokens
