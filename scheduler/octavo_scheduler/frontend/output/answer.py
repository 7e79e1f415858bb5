"""One request's output, on its way from the core to the caller."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from datetime import timedelta

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.model import ServedModel
from octavo_scheduler.frontend.output.choice import Choice, logprob_entry, token_entry
from octavo_scheduler.frontend.output.message_budget import MessageBudget
from octavo_scheduler.outputs import FinishReason, Logprobs, Token
from octavo_scheduler.request import Request

_TOKENS_IN_MESSAGE = 256  # keeps a message far below a client's usual limit of 4 MB


class Answer:
    """Tokens wait here for their reader, so a slow reader loses nothing and delays nobody."""

    def __init__(
        self, request: Request, model: ServedModel, arrival: float, budget: MessageBudget
    ) -> None:
        self.request, self._model, self.arrival, self._budget = request, model, arrival, budget
        self._vocabulary = model.tokenizer.vocabulary
        self.choices = [Choice(i, request, self._vocabulary) for i in range(request.params.n)]
        self._num_open = len(self.choices)
        self._prompt_logprobs: deque[Logprobs] = deque()
        self._owes_first_prompt_token = request.params.prompt_logprobs
        self._readable = asyncio.Event()
        self._num_unread, self._wake_at = 0, 1  # tokens
        self._fingerprint = ""
        self.cached_tokens = 0
        self.timings: dict[str, float] = {}
        self.error: RequestError | None = None

    @property
    def is_complete(self) -> bool:
        return not self._num_open

    @property
    def usage(self) -> pb.Usage:
        return pb.Usage(
            prompt_tokens=len(self.request.prompt),
            completion_tokens=sum(choice.num_tokens for choice in self.choices),
            cached_tokens=self.cached_tokens,
        )

    def note_running(self, fingerprint: str, cached_tokens: int) -> None:
        self._fingerprint = fingerprint
        if "queue" not in self.timings:  # later hits are on its own blocks, after a preemption
            self.cached_tokens = cached_tokens
            self._note_time("queue")

    def add_prompt_logprobs(self, entries: list[Logprobs]) -> None:
        self._prompt_logprobs += entries

    def add(self, token: Token) -> FinishReason | None:
        """Gives how the token's choice has ended, if it has."""
        if "first_token" not in self.timings:
            self._note_time("first_token")
        choice = self.choices[token.choice]
        choice.add(token)
        self._num_unread += 1
        if choice.finish:
            self._num_open -= 1
            if self.is_complete:
                self._note_time("total")
                self._readable.set()
        if self._num_unread >= self._wake_at:
            self._readable.set()
        return choice.finish

    def fail(self, error: RequestError) -> None:
        if not self.is_complete and not self.error:
            self.error = error
            self._readable.set()

    async def stream(self) -> AsyncIterator[pb.StreamGenerateResponse]:
        while True:
            await self._readable.wait()
            self._readable.clear()
            self._num_unread = 0
            if self._wake_at == 1 and (pause := self._budget.spend()):
                self._wake_at = _TOKENS_IN_MESSAGE
                asyncio.get_running_loop().call_later(pause, self._wake_at_each_token)
            has_backlog = self._has_news
            while has_backlog:  # what comes during a write waits for the next waking
                message, has_backlog = self._next_message(), self._has_news
                yield message
            if self.error and not self._has_news:
                raise self.error
            if self.is_complete and not self._has_news:
                return

    async def whole(self) -> pb.GenerateResponse:
        self._wake_at = _TOKENS_IN_MESSAGE
        reply = pb.GenerateResponse(choices=[pb.Choice() for _ in self.choices])
        texts: list[list[str]] = [[] for _ in self.choices]
        async for message in self.stream():
            reply.prompt_logprobs.extend(message.prompt_logprobs)
            for news in message.choices:
                reply.choices[news.index].MergeFrom(news)
                texts[news.index].append(news.text)
            await asyncio.sleep(0)  # a long backlog must not hold up the event loop
        for choice, pieces in zip(reply.choices, texts, strict=True):
            choice.text = "".join(pieces)
        for name in ("id", "model", "fingerprint", "seed"):
            setattr(reply, name, getattr(message, name))
        reply.usage.CopyFrom(message.usage)
        reply.timings.CopyFrom(message.timings)
        return reply

    @property
    def _has_news(self) -> bool:
        return any(choice.has_news for choice in self.choices)

    def _wake_at_each_token(self) -> None:
        self._wake_at = 1
        if self._num_unread:
            self._readable.set()

    def _next_message(self) -> pb.StreamGenerateResponse:
        message = pb.StreamGenerateResponse(
            id=self.request.key,
            model=self._model.name,
            fingerprint=self._fingerprint,
            seed=self.request.params.sampling.seed,
        )
        if self._owes_first_prompt_token:  # which follows nothing, and so has no logprob
            self._owes_first_prompt_token = False
            message.prompt_logprobs.append(
                token_entry(self._vocabulary, self.request.prompt[0], None)
            )
        while self._prompt_logprobs:
            if len(message.prompt_logprobs) == _TOKENS_IN_MESSAGE:
                return message
            entry = logprob_entry(self._vocabulary, self._prompt_logprobs.popleft())
            message.prompt_logprobs.append(entry)

        waiting = [choice for choice in self.choices if choice.has_news]
        share = max(1, _TOKENS_IN_MESSAGE // len(waiting))
        message.choices.extend(choice.read(share) for choice in waiting)
        if self.is_complete and not any(choice.has_news for choice in waiting):
            message.usage.CopyFrom(self.usage)
            for name, seconds in self.timings.items():
                getattr(message.timings, name).FromTimedelta(timedelta(seconds=seconds))
        return message

    def _note_time(self, name: str) -> None:
        self.timings[name] = time.monotonic() - self.arrival
