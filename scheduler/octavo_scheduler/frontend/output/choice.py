"""One choice of an answer: its tokens, kept until they are read, and their text."""

from array import array
from collections import deque

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.frontend.text.detokenizer import Detokenizer
from octavo_scheduler.frontend.text.stop_strings import StopStrings
from octavo_scheduler.frontend.text.vocabulary import Vocabulary
from octavo_scheduler.outputs import FinishReason, Logprobs, unpack_logprobs
from octavo_scheduler.params import Params

_REASONS = {FinishReason.STOP: pb.FINISH_REASON_STOP, FinishReason.LENGTH: pb.FINISH_REASON_LENGTH}


class Choice:
    """A queue of one choice's unread tokens.

    With stop strings, each token becomes text as it arrives, to find the exact token that ends the
    choice. Without them, text is made a message at a time, which is cheaper.
    """

    def __init__(
        self, index: int, params: Params, stop_strings: StopStrings | None, vocabulary: Vocabulary
    ) -> None:
        self._index = index
        self._params = params
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(stop_strings)
        self._has_stop_strings = stop_strings is not None
        # The unread tokens. Either each has a text or none has, and likewise logprobs.
        self._ids = array("i")
        self._texts: deque[str] = deque()
        self._logprobs: deque[Logprobs] = deque()
        self._ending: pb.Choice | None = None  # the finish reason and its details, until read
        self.num_tokens = 0
        self.finish: FinishReason | None = None

    @property
    def has_unread(self) -> bool:
        return bool(self._ids) or self._ending is not None

    def add(
        self,
        token_id: int,
        logprobs: Logprobs,
        finish: FinishReason | None,
        beam_score: float | None,
    ) -> None:
        """Takes the next token. `self.finish` is then set if it is the last, for any reason."""
        if not self._params.max_tokens:  # only the prompt's logprobs were wanted
            self._end(FinishReason.LENGTH)
            return
        self.num_tokens += 1
        self._ids.append(token_id)
        if logprobs:
            self._logprobs.append(logprobs)
        if self._has_stop_strings:
            self._texts.append(self._text_of([token_id], finish))
            if stop_string := self._detokenizer.matched_stop:
                self._end(FinishReason.STOP, stop_string)
                return
        if finish:
            matched = self._vocabulary.spelling(token_id) if finish is FinishReason.STOP else ""
            self._end(finish, matched, beam_score)

    def read(self, max_tokens: int, into: pb.Choice) -> int:
        """Moves up to `max_tokens` unread tokens into a message. Returns how many."""
        ids = self._ids[:max_tokens].tolist()
        del self._ids[:max_tokens]
        into.index = self._index
        into.token_ids.extend(ids)
        if self._has_stop_strings:
            into.text = "".join([self._texts.popleft() for _ in ids])
        else:
            into.text = self._text_of(ids, None if self._ids else self.finish)
        if self._logprobs:
            for _ in ids:
                fill_logprobs(into.logprobs.add(), self._vocabulary, self._logprobs.popleft())
        if self._ending is not None and not self._ids:
            into.MergeFrom(self._ending)
            self._ending = None
        return len(ids)

    def discard_unread(self) -> None:
        del self._ids[:]
        self._texts.clear()
        self._logprobs.clear()
        self._ending = None

    def _text_of(self, ids: list[int], finish: FinishReason | None) -> str:
        """The text that these tokens make certain. A final stop token has none."""
        shown = ids[:-1] if finish is FinishReason.STOP else ids
        return self._detokenizer.add(
            b"".join(map(self._vocabulary.bytes_of, shown)),
            may_stop=self.num_tokens >= self._params.min_tokens,
            last=finish is not None,
        )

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
