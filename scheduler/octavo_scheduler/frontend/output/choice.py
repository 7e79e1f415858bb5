"""One choice of an answer: its tokens, kept until they are read, and their text."""

from array import array
from collections import deque
from itertools import islice

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.frontend.calls.reader import Kind, Piece
from octavo_scheduler.frontend.chat import call_ids
from octavo_scheduler.frontend.output.text import ChoiceText, TextRules
from octavo_scheduler.frontend.text.vocabulary import Vocabulary
from octavo_scheduler.outputs import FinishReason, Logprobs, TokenDetails, unpack_logprobs
from octavo_scheduler.request import Request

_REASONS = {FinishReason.STOP: pb.FINISH_REASON_STOP, FinishReason.LENGTH: pb.FINISH_REASON_LENGTH}


class Choice:
    """A queue of one choice's unread tokens.

    With stop strings, reasoning or tools, each token becomes text as it arrives. Without them, text
    is made a message at a time, which is cheaper.
    """

    def __init__(
        self, index: int, request: Request, rules: TextRules, vocabulary: Vocabulary
    ) -> None:
        self.index = index
        self._prompt = request.prompt
        self._params = request.params
        self._vocabulary = vocabulary
        self._text = ChoiceText(rules)
        self._hides_reasoning = rules.options.hides_reasoning
        self._unread_echo = rules.options.echo
        self.reads_each_token = rules.needs_each_token
        # The unread tokens. Either each has its pieces or none has, and likewise logprobs.
        self._ids = array("i")
        self._pieces: deque[list[Piece]] = deque()
        self._logprobs: deque[Logprobs] = deque()
        self._ending: pb.Choice | None = None  # the finish reason and its details, until read
        self._num_calls_read = 0
        self.num_tokens = 0
        self.num_reasoning_tokens = 0
        self.finish: FinishReason | None = None

    @property
    def has_unread(self) -> bool:
        return bool(self._ids) or self._ending is not None

    def add(self, ids: "array[int]", details: TokenDetails) -> int:
        """Takes the next tokens, the last of which has `details`. Returns how many it kept.

        A stop string drops the tokens after it. `finish` is set if the choice has ended.
        """
        if not self._params.max_tokens:  # only the prompt's logprobs were wanted
            self._end(FinishReason.LENGTH)
            return 0
        finish = details.finish
        if self.reads_each_token:
            ids = ids[: self._read_each(ids, finish)]
        self.num_tokens += len(ids)
        self._ids += ids
        if details.logprobs:  # then every token has details, and so comes alone
            self._logprobs.append(details.logprobs)
        if self._text.matched_stop:
            self._end(FinishReason.STOP, self._text.matched_stop)
        elif finish:
            matched = self._vocabulary.spelling(ids[-1]) if finish is FinishReason.STOP else ""
            self._end(finish, matched, details.beam_score)
        return len(ids)

    def read(self, max_tokens: int, into: pb.Choice) -> int:
        """Moves up to `max_tokens` unread tokens into a message. Returns how many."""
        ids = self._ids[: self._num_readable(max_tokens) if self._pieces else max_tokens].tolist()
        del self._ids[: len(ids)]
        into.index = self.index
        into.token_ids.extend(ids)
        if self.reads_each_token:
            self._write([piece for _ in ids for piece in self._pieces.popleft()], into)
        else:
            ((_, into.text),) = self._text.add(ids, None if self._ids else self.finish, False)
        if self._unread_echo:
            into.text, self._unread_echo = self._unread_echo + into.text, ""
        if self._logprobs:
            for _ in ids:
                fill_logprobs(into.logprobs.add(), self._vocabulary, self._logprobs.popleft())
        if self._ending is not None and not self._ids:
            into.MergeFrom(self._ending)
            self._ending = None
            if self._num_calls_read and self.finish is FinishReason.STOP:
                into.finish_reason = pb.FINISH_REASON_TOOL_CALLS
        return len(ids)

    def discard_unread(self) -> None:
        del self._ids[:]
        self._pieces.clear()
        self._logprobs.clear()
        self._ending = None

    def _read_each(self, ids: "array[int]", finish: FinishReason | None) -> int:
        """Makes each token's text, up to any stop string. Returns how many tokens that took."""
        text = self._text
        for count, token in enumerate(ids, 1):
            was_reasoning, length = text.is_reasoning, self.num_tokens + count
            may_stop = length >= self._params.min_tokens
            self._pieces.append(text.add([token], finish if count == len(ids) else None, may_stop))
            if was_reasoning or text.is_reasoning:
                self.num_reasoning_tokens = length
            if text.matched_stop:
                break
        return count

    def _num_readable(self, max_tokens: int) -> int:
        """Text after a call waits for the next message, since one message cannot show the order."""
        has_call = False
        for count, pieces in enumerate(islice(self._pieces, max_tokens)):
            kinds = [kind for kind, text in pieces if text]
            if has_call and Kind.TEXT in kinds:
                return count
            has_call |= Kind.NAME in kinds
        return max_tokens

    def _write(self, pieces: list[Piece], into: pb.Choice) -> None:
        into.text = "".join([text for kind, text in pieces if kind is Kind.TEXT])
        if not self._hides_reasoning:
            into.reasoning = "".join([text for kind, text in pieces if kind is Kind.REASONING])
        for kind, text in pieces:
            if kind is Kind.NAME:
                into.tool_calls.add(index=self._num_calls_read, id=self._next_call_id(), name=text)
                self._num_calls_read += 1
            elif kind is Kind.ARGUMENTS:
                if not into.tool_calls:
                    into.tool_calls.add(index=self._num_calls_read - 1)
                into.tool_calls[-1].arguments += text

    def _next_call_id(self) -> str:
        """The prompt's length tells a conversation's turns apart, and its end most others."""
        place = self._params.sampling.seed, self.index, self._num_calls_read, len(self._prompt)
        return call_ids.derived_from(repr(place).encode() + self._prompt[-256:].tobytes())

    def _end(
        self, finish: FinishReason, matched_stop: str = "", beam_score: float | None = None
    ) -> None:
        self.finish = finish
        self._ending = pb.Choice(
            finish_reason=_REASONS[finish], matched_stop=matched_stop, beam_score=beam_score
        )


def fill_token(entry: pb.TokenLogprob, vocabulary: Vocabulary, token_id: int) -> None:
    entry.token_id = token_id
    entry.token = vocabulary.spelling(token_id)
    entry.bytes = vocabulary.bytes_of(token_id)


def fill_logprobs(entry: pb.TokenLogprob, vocabulary: Vocabulary, logprobs: Logprobs) -> None:
    """Writes one position's token and its alternatives into an empty entry."""
    for place, (token_id, logprob) in enumerate(unpack_logprobs(logprobs)):
        each = entry.top.add() if place else entry
        fill_token(each, vocabulary, token_id)
        each.logprob = logprob
