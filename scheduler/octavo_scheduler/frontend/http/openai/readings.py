"""What the completion routes show of how a prompt was read.

A front end has the tokenizer. A batch has only a gRPC reply, whose logprobs spell their own tokens.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, TypeAlias, cast

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.frontend.http.openai.logprobs import TextOffsets
from octavo_scheduler.frontend.http.reply.writer import Totals

if TYPE_CHECKING:  # these import transformers, which would cost a batch seconds
    from octavo_scheduler.frontend.model import ServedModel
    from octavo_scheduler.frontend.output.answer import Answer
    from octavo_scheduler.frontend.text.vocabulary import Vocabulary

Model: TypeAlias = "ServedModel | Reading"


@dataclass(frozen=True)
class Reading:
    """One prompt's tokens, and the rules for its answer's text."""

    vocabulary: "Vocabulary | _ScoredTokens"
    ids: Sequence[int]
    offsets: Sequence[int]  # of each token in a text prompt that is scored whole
    is_truncated: bool
    keeps_special_tokens: bool
    hides_reasoning: bool


def readings_of(answers: Sequence[Totals], model: Model) -> list[Reading]:
    """A front end passes its answers and its model. A batch passes a ready `Reading`."""
    if isinstance(model, Reading):
        return [model]
    return [
        Reading(
            model.tokenizer.vocabulary,
            each.core.prompt,
            each.prompt_offsets,
            each.is_truncated,
            each.text.keeps_special_tokens,
            bool(each.text.hides_reasoning and each.text.syntax and each.text.syntax.reasoning),
        )
        for each in (cast("Answer", answer).request for answer in answers)
    ]


def from_reply(request: pb.GenerateRequest, reply: pb.StreamGenerateResponse) -> Reading:
    """The reading that a whole reply shows. The prompt's tokens come from `prompt_logprobs`."""
    scored = reply.prompt_logprobs
    vocabulary = _ScoredTokens(chain(scored, *(choice.logprobs for choice in reply.choices)))
    ids = [entry.token_id for entry in scored]
    spelled = vocabulary.text_of(ids)
    is_whole = bool(request.prompt) and request.prompt in spelled
    offsets = []
    if is_whole:  # the tokenizer may have put a BOS or a space before the text
        starts = TextOffsets(-spelled.rindex(request.prompt), vocabulary.spelled_bytes_of)
        offsets = [max(0, start) for start in starts.of(scored)]
    is_hidden = request.HasField("include_reasoning") and not request.include_reasoning
    return Reading(
        vocabulary,
        ids,
        offsets,
        is_truncated=request.HasField("truncate_prompt_tokens") and not is_whole,
        keeps_special_tokens=request.HasField("skip_special_tokens")
        and not request.skip_special_tokens,
        hides_reasoning=is_hidden and reply.usage.reasoning_tokens > 0,
    )


class _ScoredTokens:
    """A `Vocabulary` of only the tokens that some logprobs hold."""

    def __init__(self, entries: Iterable[pb.TokenLogprob]) -> None:
        self._entries = {each.token_id: each for entry in entries for each in (entry, *entry.top)}

    def bytes_of(self, token: int) -> bytes:
        return self._entries[token].bytes

    def spelled_bytes_of(self, token: int) -> bytes:
        return self.bytes_of(token) or self._entries[token].token.encode()

    def spelling(self, token: int) -> str:
        return self.text_of([token])

    def text_of(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.spelled_bytes_of, tokens)).decode(errors="replace")
