"""One of a request's answers: its tokens as text, kept until they are read."""

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.frontend.text.detokenizer import Detokenizer
from octavo_scheduler.frontend.text.vocabulary import Vocabulary
from octavo_scheduler.outputs import FinishReason, Logprobs, Token, unpack_logprobs
from octavo_scheduler.request import Request

_REASONS = {FinishReason.STOP: pb.FINISH_REASON_STOP, FinishReason.LENGTH: pb.FINISH_REASON_LENGTH}


class Choice:
    def __init__(self, index: int, request: Request, vocabulary: Vocabulary) -> None:
        self._index, self._params, self._vocabulary = index, request.params, vocabulary
        self._detokenizer = Detokenizer(request.stop_strings)
        self._has_stop_strings = bool(request.stop_strings)
        # Of the tokens not yet read. There are texts, or logprobs, for each or for none.
        self._ids, self._texts, self._logprobs = list[int](), list[str](), list[Logprobs]()
        self._ending: pb.Choice | None = None  # until it is read
        self.num_tokens, self.last_token_time = 0, 0.0
        self.finish: FinishReason | None = None

    @property
    def has_news(self) -> bool:
        return bool(self._ids) or self._ending is not None

    def add(self, token: Token) -> None:
        if not self._params.max_tokens:  # only the prompt's logprobs were wanted
            self._end(FinishReason.LENGTH)
            return
        self.num_tokens += 1
        self._ids.append(token.token_id)
        if token.logprobs:
            self._logprobs.append(token.logprobs)
        if self._has_stop_strings:  # or else the text can wait, and be made a message at a time
            self._texts.append(self._text_of([token.token_id], token.finish))
            if stop_string := self._detokenizer.matched_stop:
                self._end(FinishReason.STOP, stop_string)
                return
        if token.finish:
            is_stop_token = token.finish is FinishReason.STOP
            matched = self._vocabulary.spelling(token.token_id) if is_stop_token else ""
            self._end(token.finish, matched, token.beam_score)

    def read(self, most_tokens: int) -> pb.Choice:
        part = slice(most_tokens)
        ids, texts, logprobs = self._ids[part], self._texts[part], self._logprobs[part]
        del self._ids[part], self._texts[part], self._logprobs[part]
        if not self._has_stop_strings:
            texts = [self._text_of(ids, None if self._ids else self.finish)]
        news = pb.Choice(index=self._index, text="".join(texts), token_ids=ids)
        for each in logprobs:
            news.logprobs.append(logprob_entry(self._vocabulary, each))
        if self._ending is not None and not self._ids:
            news.MergeFrom(self._ending)
            self._ending = None
        return news

    def _text_of(self, ids: list[int], finish: FinishReason | None) -> str:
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


def token_entry(vocabulary: Vocabulary, token: int, logprob: float | None) -> pb.TokenLogprob:
    spelling, data = vocabulary.spelling(token), vocabulary.bytes_of(token)
    return pb.TokenLogprob(token_id=token, token=spelling, bytes=data, logprob=logprob)


def logprob_entry(vocabulary: Vocabulary, logprobs: Logprobs) -> pb.TokenLogprob:
    entry, *top = (
        token_entry(vocabulary, token, logprob) for token, logprob in unpack_logprobs(logprobs)
    )
    entry.top.extend(top)
    return entry
