"""One iteration's batch for one worker."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol, TypeVar

from octavo_common.protos import worker_pb2 as pb
from octavo_scheduler.core.adapters import SentPiece
from octavo_scheduler.core.step.block_moves import BlockMoves
from octavo_scheduler.core.step.drafts import Drafts
from octavo_scheduler.core.step.forward import Forward
from octavo_scheduler.core.step.logit_edits import LogitEdits
from octavo_scheduler.core.step.logprobs import WantedLogprobs
from octavo_scheduler.core.step.masks import Masks
from octavo_scheduler.core.step.packing import pack_ints
from octavo_scheduler.core.step.samples import Samples
from octavo_scheduler.core.step.state_changes import StateChanges


class _Part(Protocol):
    def pack(self, message: pb.Step) -> None: ...


_Extra = TypeVar("_Extra", bound=_Part)


class Step:
    """Block moves, a forward pass, and samples: worker.proto's `Step`, as a part for each concern.

    The step is kept until its result arrives, to say which sequence each token belongs to. Most
    steps have only a forward pass and samples, so each extra part is made when it is first used.
    """

    forward: Forward  # the builder sets these two
    samples: Samples
    adapter_piece: SentPiece | None = None
    released: Sequence[int] = ()  # the ids of the sequences that the worker can forget
    extras: tuple[_Part, ...] = ()  # the extra parts that have been made

    def __init__(self, step_id: int) -> None:
        self.id = step_id

    @cached_property
    def moves(self) -> BlockMoves:
        return self._add(BlockMoves())

    @cached_property
    def edits(self) -> LogitEdits:
        return self._add(LogitEdits())

    @cached_property
    def masks(self) -> Masks:
        return self._add(Masks())

    @cached_property
    def logprobs(self) -> WantedLogprobs:
        return self._add(WantedLogprobs())

    @cached_property
    def drafts(self) -> Drafts:
        return self._add(Drafts())

    @cached_property
    def state_changes(self) -> StateChanges:
        return self._add(StateChanges())

    def message(self) -> pb.ToWorker:
        message = (envelope := pb.ToWorker()).step
        message.id = self.id
        self.forward.pack(message)
        self.samples.pack(message)
        for part in self.extras:
            part.pack(message)
        if self.released:
            message.released = pack_ints(self.released)
        if self.adapter_piece:
            message.adapter_piece.CopyFrom(self.adapter_piece.message)
        return envelope

    def is_answered_by(self, result: pb.StepResult, vocab_size: int) -> bool:
        """Whether the result has this step's id and sizes, and only tokens of the vocabulary."""
        if result.id != self.id or not self.samples.fits(result, vocab_size):
            return False
        has_logprobs = result.logprob_ids or result.logprobs or result.requested_logprobs
        if not (self.extras or has_logprobs or result.skipped_samples or result.draft_token_ids):
            return True
        return (
            self.logprobs.fits(result, vocab_size)
            and self.masks.fits(result)
            and self.drafts.fits(result)
        )

    def _add(self, part: _Extra) -> _Extra:
        self.extras += (part,)
        return part
