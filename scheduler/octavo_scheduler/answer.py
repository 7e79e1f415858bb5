"""One request's output, on its way from the core to the caller."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from datetime import timedelta

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.core.events import Finish, Logprobs, Token
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.model import ServedModel
from octavo_scheduler.request import Request
from octavo_scheduler.text.detokenizer import Detokenizer

_TOKENS_IN_MESSAGE = 256  # keeps a message far below a client's usual limit of 4 MB
_REASONS = {Finish.STOP: pb.FINISH_REASON_STOP, Finish.LENGTH: pb.FINISH_REASON_LENGTH}


class Answer:
    """Tokens wait here for their reader, so a slow reader loses nothing and delays nobody."""

    def __init__(self, request: Request, model: ServedModel, arrival: float) -> None:
        self.request, self._model, self._arrival = request, model, arrival
        self._vocabulary = model.tokenizer.vocabulary
        self._detokenizer = Detokenizer(request.stop_strings)
        self._unread: deque[tuple[Token, str]] = deque()
        self._readable = asyncio.Event()
        self._wake_at = 1  # unread tokens
        self._fingerprint = self._matched_stop = ""
        self.num_tokens = 0
        self.timings: dict[str, float] = {}
        self.finish: Finish | None = None
        self.error: RequestError | None = None

    def note_running(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        self._note_time("queue")

    def add(self, token: Token) -> None:
        if token.finish is Finish.FAILED:
            message = "the model's logits are not finite; --kv-cache-dtype float32 may cure it"
            self.fail(RequestError(Reason.NON_FINITE_LOGITS, message))
            return
        self.num_tokens += 1
        if self.num_tokens == 1:
            self._note_time("first_token")
        is_stop_token = token.finish is Finish.STOP
        text = self._detokenizer.add(
            b"" if is_stop_token else self._vocabulary.bytes_of(token.token_id),
            may_stop=self.num_tokens >= self.request.params.min_tokens,
            last=token.finish is not None,
        )
        self._unread.append((token, text))
        self.finish = token.finish
        if self._detokenizer.matched_stop:
            self.finish, self._matched_stop = Finish.STOP, self._detokenizer.matched_stop
        elif is_stop_token:
            self._matched_stop = self._vocabulary.spelling(token.token_id)
        if self.finish:
            self._note_time("total")
        if self.finish or len(self._unread) >= self._wake_at:
            self._readable.set()

    def fail(self, error: RequestError) -> None:
        if not self.finish:
            self.finish, self.error = Finish.FAILED, error
            self._readable.set()

    async def stream(self) -> AsyncIterator[pb.StreamGenerateResponse]:
        while True:
            await self._readable.wait()
            self._readable.clear()
            while self._unread:
                yield self._next_message()
            if self.error:
                raise self.error
            if self.finish:
                return

    async def whole(self) -> pb.GenerateResponse:
        self._wake_at = _TOKENS_IN_MESSAGE
        choice, texts = pb.Choice(), []
        async for message in self.stream():
            choice.MergeFrom(message.choices[0])
            texts.append(message.choices[0].text)
        choice.text = "".join(texts)
        return pb.GenerateResponse(
            id=message.id,
            model=message.model,
            fingerprint=message.fingerprint,
            seed=message.seed,
            choices=[choice],
            usage=message.usage,
            timings=message.timings,
        )

    def _next_message(self) -> pb.StreamGenerateResponse:
        count = min(len(self._unread), _TOKENS_IN_MESSAGE)
        pieces = [self._unread.popleft() for _ in range(count)]
        message = pb.StreamGenerateResponse(
            id=self.request.key,
            model=self._model.name,
            fingerprint=self._fingerprint,
            seed=self.request.params.sampling.seed,
        )
        choice = message.choices.add(
            text="".join(text for _, text in pieces),
            token_ids=[token.token_id for token, _ in pieces],
            logprobs=[self._entry(token.logprobs) for token, _ in pieces if token.logprobs],
        )
        if self.finish in _REASONS and not self._unread:
            choice.finish_reason, choice.matched_stop = _REASONS[self.finish], self._matched_stop
            message.usage.prompt_tokens = len(self.request.prompt)
            message.usage.completion_tokens = self.num_tokens
            for name, seconds in self.timings.items():
                getattr(message.timings, name).FromTimedelta(timedelta(seconds=seconds))
        return message

    def _entry(self, logprobs: Logprobs) -> pb.TokenLogprob:
        chosen, *top = (
            pb.TokenLogprob(
                token_id=token,
                token=self._vocabulary.spelling(token),
                bytes=self._vocabulary.bytes_of(token),
                logprob=logprob,
            )
            for token, logprob in logprobs
        )
        chosen.top.extend(top)
        return chosen

    def _note_time(self, name: str) -> None:
        self.timings.setdefault(name, time.monotonic() - self._arrival)
