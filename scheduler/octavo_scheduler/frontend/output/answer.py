"""One request's output, on its way from the scheduler to the caller."""

import asyncio
import time
from array import array
from collections import deque
from collections.abc import AsyncIterator, Callable
from datetime import timedelta
from functools import partial
from itertools import chain

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.checkpoint import Checkpoint
from octavo_scheduler.frontend.model import ServedModel
from octavo_scheduler.frontend.output.choice import Choice, fill_logprobs, fill_token
from octavo_scheduler.frontend.output.joining import joined_fingerprint
from octavo_scheduler.frontend.output.streams import Stream
from octavo_scheduler.frontend.output.text import TextRules
from octavo_scheduler.frontend.output.timeline import Timeline
from octavo_scheduler.frontend.pacer import Pacer, Work
from octavo_scheduler.frontend.request import CallInfo, TextRequest
from octavo_scheduler.messages import Cancel, StopChoice
from octavo_scheduler.outputs import LOGPROB_PAIR, NO_DETAILS, Logprobs, TokenDetails
from octavo_scheduler.request import Request
from octavo_scheduler.transitions import Admitted, Transition

# These keep a message quick to build, and far below a client's usual limit of 4 MB.
_TOKENS_IN_MESSAGE = 256
_LOGPROBS_IN_MESSAGE = 1024


def _name_tokens_by_id(message: pb.StreamGenerateResponse) -> None:
    for entry in chain(message.prompt_logprobs, *(each.logprobs for each in message.choices)):
        for each in (entry, *entry.top):
            each.token = f"token_id:{each.token_id}"


class Answer:
    """Holds a request's tokens until its caller reads them, so a slow reader delays nobody.

    Tokens gather in `streams`, and are taken in runs: when the reader wants a message, or sooner if
    a token has details or may complete a stop string.

    The scheduler hears of a stop string late, and runs past it. Whatever arrives for a choice that
    has ended is dropped here, so the text and the usage are exact.
    """

    def __init__(
        self,
        request: TextRequest,
        call: CallInfo,
        model: ServedModel,
        pacer: Pacer,
        send: Callable[[StopChoice | Cancel], None],
    ) -> None:
        # Keep to under 30 attributes. With more, CPython gives each answer a slower, larger dict.
        self.request = request
        self.call = call
        self.id = request.core.id
        self.model_name = request.core.adapter_name or model.name
        self._vocabulary = model.tokenizer.vocabulary
        self._seed = request.core.params.sampling.seed
        self._pacer = pacer
        self._send = send  # to the scheduler
        params = request.core.params
        rules = TextRules(request.text, self._vocabulary)
        self.choices = [Choice(i, request.core, rules, self._vocabulary) for i in range(params.n)]
        self.streams = [Stream(partial(self._take, i)) for i in range(params.n)]
        self._num_open_choices = params.n
        self._unread_choices: dict[Choice, None] = {}  # in the order in which they will be read
        self._prompt_logprobs: deque[Logprobs] = deque()
        num_beside = max(params.top_logprobs, len(params.logprob_token_ids) // 4)
        num_logprobs = 1 + num_beside if params.logprobs or params.prompt_logprobs else 0
        self._token_bytes = 4 + num_logprobs * LOGPROB_PAIR.size + 64 * rules.needs_each_token
        self._message_tokens = min(_TOKENS_IN_MESSAGE, _LOGPROBS_IN_MESSAGE // max(1, num_logprobs))
        self._num_unread = 0  # tokens
        self._wake_at = 1  # this many unread tokens wake the reader
        self._reader: asyncio.Future[None] | None = None  # what `messages` waits for
        self._reader_work: Work | None = None  # the pacer's line that `_reader` last joined
        self._is_first = True  # until a message is read
        self._last_read: float | None = None  # None while the reader waits for a message
        self.fingerprint = ""  # joins those of all the workers that ran the request
        self._weights_id = ""
        self._max_tokens = params.max_tokens  # until the scheduler has fitted it
        self._owes_totals = True
        self.timeline = Timeline(request.core.arrival)
        self._usage = pb.Usage(prompt_tokens=len(request.core.prompt))  # `usage` adds the rest
        self.timings: dict[str, float] = {}  # by the field names of `pb.Timings`
        self.error: RequestError | None = None

    @property
    def correlation_id(self) -> str:
        return self.request.correlation_id or self.call.request_id

    @property
    def awaits_tokens(self) -> bool:
        """Whether the reader is waiting, and will take new tokens as soon as it may."""
        return self._last_read is None and self._wake_at == 1

    @property
    def is_complete(self) -> bool:
        return not self._num_open_choices

    @property
    def outcome(self) -> str:
        """How the request has ended, for the log and the metrics."""
        if self.error:
            return self.error.reason.name.lower()
        if self.is_complete:
            return "complete"
        return "deadline_exceeded" if time.monotonic() >= self.call.deadline else "cancelled"

    @property
    def usage(self) -> pb.Usage:
        usage = pb.Usage(
            completion_tokens=sum(choice.num_tokens for choice in self.choices),
            reasoning_tokens=sum(choice.num_reasoning_tokens for choice in self.choices),
        )
        usage.MergeFrom(self._usage)
        return usage

    @property
    def new_lengths(self) -> list[int]:
        """How many tokens the scheduler has given each choice."""
        return [choice.num_tokens for choice in self.choices]

    @property
    def num_unread_bytes(self) -> int:
        """4 bytes for each unread token, 8 for each of its logprobs, and 64 if its text is kept.

        Tokens that are only waiting to fill a message do not count.
        """
        if self._num_unread < self._wake_at:
            return len(self._prompt_logprobs) * self._token_bytes
        return (self._num_unread + len(self._prompt_logprobs)) * self._token_bytes

    @property
    def seconds_since_last_read(self) -> float:
        """How long the reader has been busy with its last message. 0 while it waits for more."""
        return 0 if self._last_read is None else time.monotonic() - self._last_read

    def checkpoint(self) -> Checkpoint:
        """For a request that has begun to run."""
        core, circumstances = self.request.core, self.request.circumstances
        return Checkpoint(
            id=self.id,
            arrived=time.time() - (time.monotonic() - core.arrival),
            seed=self._seed,
            max_tokens=self._max_tokens,
            prompt=self.request.prompt_digest,
            settings=self.request.settings_digest,
            max_model_len=circumstances.max_model_len,
            local_time=circumstances.now,
            weights=self._weights_id,
            fingerprint=self.fingerprint,
        )

    async def for_scheduler(self) -> Request:
        """The request to submit. Call it once, before anything else."""
        return self.request.core

    # What the scheduler has sent.

    def note(self, transition: Transition) -> None:
        self.catch_up()
        if self.is_complete:
            return
        self.timeline.note(transition)
        self._watch_streams()  # the next token begins a phase
        if isinstance(transition, Admitted):
            earlier = [self.fingerprint] if transition.has_output else []
            self.fingerprint = joined_fingerprint([*earlier, transition.fingerprint])
            self._weights_id, self._max_tokens = transition.weights, transition.max_tokens
            if (
                "queue" not in self.timings
            ):  # after a preemption, hits are on the request's own blocks
                self._usage.cached_tokens = min(transition.cached_tokens, self._usage.prompt_tokens)
                self._note_time("queue")

    def add_prompt_logprobs(self, entries: list[Logprobs]) -> None:
        if not self.error:
            self._prompt_logprobs += entries

    def catch_up(self) -> None:
        """Takes the tokens that wait in the streams. Counts such as `usage` then include them."""
        for index, stream in enumerate(self.streams):
            if stream.ids:
                self._take(index, NO_DETAILS)

    def fail(self, error: RequestError) -> None:
        """Ends the answer with an error after its unread tokens, unless it has ended already."""
        self.catch_up()
        if not self.is_complete and not self.error:
            self.error = error
            self._wake_reader()

    def close(self) -> None:
        self.catch_up()
        for stream in self.streams:
            stream.close()

    def _take(self, index: int, details: TokenDetails) -> None:
        """Moves a stream's tokens to its choice. `details` are those of the last token."""
        stream, choice = self.streams[index], self.choices[index]
        if not (ids := stream.ids):
            return
        stream.ids = array("i")
        if choice.finish or self.error:
            return
        self._add(choice, ids, details)
        if choice.finish:
            self._note_finish()
            if not details.finish:
                self._send(StopChoice(self.id, index))
        if self._reader and self._is_readable:
            self._wake_reader()

    def _add(self, choice: Choice, ids: "array[int]", details: TokenDetails) -> None:
        if "first_token" not in self.timings:
            self._note_time("first_token")
        stream = self.streams[choice.index]
        stream.is_watched = choice.reads_each_token
        self.timeline.note_token(stream.last_arrival)
        count = choice.add(ids, details)
        if details is not NO_DETAILS and count == len(ids):
            self._usage.draft_tokens += details.num_drafted
            self._usage.accepted_draft_tokens += details.is_speculated
        self._unread_choices[choice] = None
        self._num_unread += count or 1

    def discard_unread(self, error: RequestError) -> None:
        """Frees the unread output, and ends the answer with an error in its place."""
        for choice in self._unread_choices:
            choice.discard_unread()
        self._unread_choices.clear()
        self._prompt_logprobs.clear()
        self._num_unread = 0
        self.timings.pop("total", None)
        self.error = error
        self._wake_reader()

    # What the caller reads.

    async def messages(self, *, eager: bool) -> AsyncIterator[pb.StreamGenerateResponse]:
        """The answer, piece by piece. Raises its error, if it has one, after its last token.

        If `eager`, each token is given as soon as it can be. If not, only full messages are.
        """
        self._wake_at = 1 if eager else self._message_tokens
        while True:
            if not (self.error or self.is_complete) or self._unread_choices:
                await self._wait_to_read()
                self.catch_up()
            if self._unread_choices or (self.is_complete and self._owes_totals and not self.error):
                message = self._next_message()
                if self.request.returns_tokens_as_ids:
                    _name_tokens_by_id(message)
                self._last_read = time.monotonic()
                yield message
                self._last_read = None
            elif self.error:
                raise RequestError(*self.error.args)
            elif self.is_complete:
                return

    @property
    def _is_readable(self) -> bool:
        return self._num_unread >= self._wake_at or not self._num_open_choices or bool(self.error)

    def _wait_to_read(self) -> asyncio.Future[None]:
        """A future that is resolved once there is something to read, and the pacer allows it."""
        self._reader = self._reader_work = None
        self.catch_up()
        self._reader = asyncio.get_running_loop().create_future()
        if self._is_readable:
            self._wake_reader()
        elif self._wake_at == 1:
            self._watch_streams()
        return self._reader

    def _wake_reader(self) -> None:
        """Puts a waiting reader in the pacer's line, or moves it to a line that suits it better."""
        if self._is_first or not self._num_open_choices or self.error:
            work = Work.START_OR_END
        else:
            work = Work.NEW_TOKENS if self._num_unread < self._message_tokens else Work.NEXT_PIECE
        if self._reader and work is not self._reader_work and not self._reader.done():
            self._reader_work = work
            self._pacer.enqueue(work, self._reader)

    def _watch_streams(self) -> None:
        for stream in self.streams:
            stream.is_watched = True

    def _next_message(self) -> pb.StreamGenerateResponse:
        message = pb.StreamGenerateResponse(
            id=self.id,
            model=self.model_name,
            fingerprint=self.fingerprint,
            seed=self._seed,
        )
        if self._is_first:
            self._is_first = False
            core = self.request.core
            if self.request.returns_prompt_ids:
                message.prompt_token_ids.extend(core.prompt)
            if core.params.prompt_logprobs:  # the first token follows nothing, so it has no logprob
                fill_token(message.prompt_logprobs.add(), self._vocabulary, core.prompt[0])
        while self._prompt_logprobs:
            if len(message.prompt_logprobs) == self._message_tokens:
                return message
            entry = message.prompt_logprobs.add()
            fill_logprobs(entry, self._vocabulary, self._prompt_logprobs.popleft())

        room = self._message_tokens
        for choice in list(self._unread_choices):
            if not room:
                break
            del self._unread_choices[choice]
            count = max(1, choice.read(room, message.choices.add()))
            self._num_unread -= count
            room -= count
            if choice.has_unread:
                self._unread_choices[choice] = None
        if self.is_complete and not self._unread_choices:
            self._owes_totals = False
            message.usage.CopyFrom(self.usage)
            message.weights = self._weights_id
            for name, seconds in self.timings.items():
                getattr(message.timings, name).FromTimedelta(timedelta(seconds=seconds))
        return message

    def _note_finish(self) -> None:
        self._num_open_choices -= 1
        if self.is_complete:
            self._note_time("total")

    def _note_time(self, name: str) -> None:
        self.timings[name] = time.monotonic() - self.request.core.arrival
