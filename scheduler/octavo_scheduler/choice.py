"""One of a request's answers: its tokens as text, kept until they are read."""

from collections import deque

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.core.events import Finish, Logprobs, Token
from octavo_scheduler.request import Request
from octavo_scheduler.text.detokenizer import Detokenizer
from octavo_scheduler.text.vocabulary import Vocabulary

_REASONS = {Finish.STOP: pb.FINISH_REASON_STOP, Finish.LENGTH: pb.FINISH_REASON_LENGTH}


class Choice:
    def __init__(self, index: int, request: Request, vocabulary: Vocabulary) -> None:
        self._index, self._params, self._vocabulary = index, request.params, vocabulary
        self._detokenizer = Detokenizer(request.stop_strings)
        self._unread: deque[tuple[Token, str]] = deque()
        self._ending: pb.Choice | None = None  # until it is read
        self.num_tokens, self.last_token_time = 0, 0.0
        self.finish: Finish | None = None

    @property
    def has_news(self) -> bool:
        return bool(self._unread) or self._ending is not None

    def add(self, token: Token) -> None:
        if not self._params.max_tokens:  # only the prompt's logprobs were wanted
            self._end(Finish.LENGTH)
            return
        self.num_tokens += 1
        is_stop_token = token.finish is Finish.STOP
        text = self._detokenizer.add(
            b"" if is_stop_token else self._vocabulary.bytes_of(token.token_id),
            may_stop=self.num_tokens >= self._params.min_tokens,
            last=token.finish is not None,
        )
        self._unread.append((token, text))
        if stop_string := self._detokenizer.matched_stop:
            self._end(Finish.STOP, stop_string)
        elif token.finish:
            matched = self._vocabulary.spelling(token.token_id) if is_stop_token else ""
            self._end(token.finish, matched, token.beam_score)

    def read(self, most_tokens: int) -> pb.Choice:
        pieces = [self._unread.popleft() for _ in range(min(len(self._unread), most_tokens))]
        news = pb.Choice(
            index=self._index,
            text="".join(text for _, text in pieces),
            token_ids=[token.token_id for token, _ in pieces],
            logprobs=[logprob_entry(self._vocabulary, t.logprobs) for t, _ in pieces if t.logprobs],
        )
        if self._ending is not None and not self._unread:
            news.MergeFrom(self._ending)
            self._ending = None
        return news

    def _end(self, finish: Finish, matched_stop: str = "", beam_score: float | None = None) -> None:
        self.finish = finish
        self._ending = pb.Choice(
            finish_reason=_REASONS[finish], matched_stop=matched_stop, beam_score=beam_score
        )


def token_entry(vocabulary: Vocabulary, token: int, logprob: float | None) -> pb.TokenLogprob:
    spelling, data = vocabulary.spelling(token), vocabulary.bytes_of(token)
    return pb.TokenLogprob(token_id=token, token=spelling, bytes=data, logprob=logprob)


def logprob_entry(vocabulary: Vocabulary, logprobs: Logprobs) -> pb.TokenLogprob:
    entry, *top = (token_entry(vocabulary, token, logprob) for token, logprob in logprobs)
    entry.top.extend(top)
    return entry
