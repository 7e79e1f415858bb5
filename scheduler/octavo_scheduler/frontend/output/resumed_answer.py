"""An answer that resumes a broken stream."""

import time
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import cannot_resume, invalid
from octavo_scheduler.frontend.checkpoint import Checkpoint
from octavo_scheduler.frontend.output.answer import Answer
from octavo_scheduler.frontend.output.choice import Choice
from octavo_scheduler.frontend.pacer import Work
from octavo_scheduler.messages import Cancel
from octavo_scheduler.outputs import FinishReason, TokenDetails
from octavo_scheduler.request import History, Request, Resumption
from octavo_scheduler.transitions import Admitted, Transition

_TOKENS_IN_TURN = 256


class ResumedAnswer(Answer):
    """Replays the delivered tokens through each choice's text, without sending them again.

    Most of those tokens then go to the scheduler as history. The rest are generated again and
    compared: all of a beam search's, and a last token that may or may not end the grammar.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert self.request.delivered
        self._first, self._delivered = self.request.delivered
        self._to_repeat = [array("i") for _ in self.choices]
        self._num_known = [0] * len(self.choices)
        self.fingerprint, self._weights_id = self._first.fingerprint, self._first.weights

    @property
    def new_lengths(self) -> list[int]:
        return [
            c.num_tokens - known for c, known in zip(self.choices, self._num_known, strict=True)
        ]

    def checkpoint(self) -> Checkpoint:
        update = {"fingerprint": self.fingerprint, "max_tokens": self._max_tokens}
        return self._first.model_copy(update=update)

    async def for_scheduler(self) -> Request:
        histories = []
        for index, (choice, tokens) in enumerate(zip(self.choices, self._delivered, strict=True)):
            known = self._num_known[index] = len(tokens) - self._num_to_repeat(tokens)
            self._to_repeat[index].extend(tokens[known:])
            await self._replay(choice, tokens[:known])
            if not choice.finish:
                histories.append(History(index, tokens[:known]))
        age = max(0, time.time() - self._first.arrived)
        resumption = Resumption(self._first.weights, age, histories if any(self._num_known) else [])
        return replace(self.request.core, resumption=resumption)

    def note(self, transition: Transition) -> None:
        if isinstance(transition, Admitted):  # so that the earlier fingerprint stays
            transition = transition._replace(has_output=True)
        super().note(transition)

    def _add(self, choice: Choice, ids: "array[int]", details: TokenDetails) -> None:
        expected = self._to_repeat[choice.index]
        if repeated := ids[: len(expected)]:
            new = ids[len(repeated) :]
            finish = None if new else details.finish
            if repeated != expected[: len(repeated)] or (finish and len(expected) > len(repeated)):
                message = "this worker's numerics give other tokens than were delivered"
                self.fail(cannot_resume(message))
                self._send(Cancel(self.id))
                return
            del expected[: len(repeated)]
            _add_silently(choice, repeated, finish)
            ids = new
        if ids and not choice.finish:
            super()._add(choice, ids, details)

    def _num_to_repeat(self, tokens: Sequence[int]) -> int:
        params = self.request.core.params
        if params.beam or not tokens:
            return len(tokens)
        is_stop_id = tokens[-1] in params.stop_ids  # within a constrained value, that is only text
        return int(bool(params.grammar and is_stop_id and tokens[-1] != params.grammar.end_id))

    async def _replay(self, choice: Choice, tokens: "array[int]") -> None:
        params = self.request.core.params
        end_ids = {params.grammar.end_id} if params.grammar else params.stop_ids
        length = next((n for n, token in enumerate(tokens, 1) if token in end_ids), None)
        finish = FinishReason.STOP
        if length is None or length > params.max_tokens:
            length, finish = params.max_tokens, FinishReason.LENGTH
        for start in range(0, len(tokens), _TOKENS_IN_TURN):
            run = tokens[start : min(start + _TOKENS_IN_TURN, length)]
            if run and not choice.finish:
                _add_silently(choice, run, finish if start + len(run) == length else None)
            await self._pacer.wait(Work.NEXT_PIECE)
        if choice.num_tokens < len(tokens):
            raise invalid("resume.choices", "a choice's tokens go on past its end")
        if choice.finish:
            self._note_finish()


def _add_silently(choice: Choice, ids: "array[int]", finish: FinishReason | None) -> None:
    """Reads the tokens too. Unlike discarding, that advances the text and the count of calls."""
    choice.add(ids, TokenDetails(finish=finish))
    while choice.has_unread:
        choice.read(_TOKENS_IN_TURN, pb.Choice())
