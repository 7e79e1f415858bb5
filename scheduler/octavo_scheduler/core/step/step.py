"""One iteration's batch for one worker."""

from array import array

from octavo_common.protos import worker_pb2 as pb
from octavo_scheduler.core.adapters import SentPiece
from octavo_scheduler.core.step.block_moves import BlockMoves
from octavo_scheduler.core.step.drafts import Drafts
from octavo_scheduler.core.step.forward import Forward
from octavo_scheduler.core.step.logit_edits import LogitEdits
from octavo_scheduler.core.step.logprobs import WantedLogprobs
from octavo_scheduler.core.step.masks import Masks
from octavo_scheduler.core.step.samples import Samples


class Step:
    """Block moves, a forward pass, and samples: worker.proto's `Step`, as a part for each concern.

    The step is kept until its result arrives, to say which sequence each token belongs to.
    """

    def __init__(self, step_id: int, moves: BlockMoves, forward: Forward, samples: Samples) -> None:
        self.id = step_id
        self.moves = moves
        self.forward = forward
        self.samples = samples
        self.edits = LogitEdits()
        self.masks = Masks()
        self.logprobs = WantedLogprobs()
        self.drafts = Drafts()
        self.adapter_piece: SentPiece | None = None
        self.released: list[int] = []  # the ids of the sequences that the worker can forget

    def message(self) -> pb.ToWorker:
        message = (envelope := pb.ToWorker()).step
        message.id = self.id
        parts = self.moves, self.forward, self.samples, self.edits, self.masks, self.logprobs
        for part in (*parts, self.drafts):
            part.pack(message)
        if self.released:
            message.released = array("i", self.released).tobytes()
        if self.adapter_piece:
            message.adapter_piece.CopyFrom(self.adapter_piece.message)
        return envelope

    def is_answered_by(self, result: pb.StepResult, vocab_size: int) -> bool:
        """Whether the result has this step's id and sizes, and only tokens of the vocabulary."""
        return (
            result.id == self.id
            and self.samples.fits(result, vocab_size)
            and self.logprobs.fits(result, vocab_size)
            and self.masks.fits(result)
            and self.drafts.fits(result)
        )
