"""The tokens that a step chooses, and those that a grammar has chosen for it."""

from typing import NamedTuple

import numpy as np

from octavo_common import wire
from octavo_common.protos import worker_pb2 as pb
from octavo_scheduler.core.batch.persistent_batch import Ints, Lineup, PersistentBatch, Rows
from octavo_scheduler.core.request.state import Sequence
from octavo_scheduler.core.step.packing import all_within


class Forced(NamedTuple):
    """A token that a step computes without sampling it."""

    sequence: Sequence
    epoch: int
    token: int
    score: int | None  # the index of its logprobs among the step's scores, if any are wanted


class Samples:
    """A step's samples. Those of the decodes come first."""

    lineup: Lineup  # once the step is closed

    def __init__(self, rows: Rows, positions: Ints) -> None:
        self._rows = rows
        self.positions = positions  # of the tokens to choose
        self._num_decodes = len(rows)
        self._after_chunks: list[tuple[int, int, int]] = []  # (row, position, token row)
        self.forced: list[Forced] = []

    def __len__(self) -> int:
        return self._num_decodes + len(self._after_chunks)

    def add(self, sequence: Sequence, token_row: int) -> int:
        """Samples the sequence's next token, which becomes pending. Returns the sample's index."""
        index = len(self)
        self._after_chunks.append((sequence.row, sequence.length, token_row))
        sequence.add_pending(index)
        return index

    def is_decode(self, index: int) -> bool:
        return index < self._num_decodes

    def close(self, batch: PersistentBatch) -> None:
        """Makes the records of all the samples. No sample may be added afterwards."""
        rows, token_rows = self._rows, ()
        draws = batch.samples.draws(rows, self.positions)
        if self._after_chunks:
            more_rows, positions, token_rows = zip(*self._after_chunks, strict=True)
            draws = np.concatenate((draws, [*map(batch.samples.draw, more_rows, positions)]))
            rows = np.concatenate((rows, more_rows))
            self.positions = np.concatenate((self.positions, positions))
        self.lineup = batch.line_up(rows, token_rows)
        self.lineup.records["draw"] = draws
        self._records = self.lineup.records.tobytes()

    def pack(self, message: pb.Step) -> None:
        message.samples = self._records

    def fits(self, result: pb.StepResult, vocab_size: int) -> bool:
        tokens = result.token_ids
        return len(tokens) == 4 * len(self) and all_within(tokens, wire.NO_TOKEN, vocab_size)
