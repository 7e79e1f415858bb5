"""The logprobs that a step asks for: those of known tokens (scores), and those of samples."""

from array import array
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from octavo_common import wire
from octavo_common.logprobs_mode import DEFAULT_MODE
from octavo_common.protos import worker_pb2 as pb
from octavo_scheduler.core.step.packing import all_within, pack_ints, pack_records
from octavo_scheduler.outputs import LOGPROB_PAIR, Logprobs
from octavo_scheduler.params import Params


class StepLogprobs(NamedTuple):
    """The logprobs in a step's result."""

    scores: list[Logprobs]
    samples: dict[int, Logprobs]  # by index, for the samples that wanted any


class WantedLogprobs:
    """Lists the positions whose logprobs are wanted. Rows here are those of the step's tokens."""

    def __init__(self) -> None:
        self._scores: list[wire.Score] = []
        self._samples: dict[int, tuple[int, int]] = {}  # (row, top logprobs), by index
        self._beam_samples: list[int] = []  # these get raw logprobs in every mode
        self._requested: dict[int, bytes] = {}  # a request's `logprob_token_ids`, by row
        self._mode: str = DEFAULT_MODE

    def add_scores(self, first_row: int, tokens: "array[int]", params: Params) -> range:
        """Scores prompt tokens, each by the row before it. Returns the scores' indexes."""
        first = len(self._scores)
        for row, token in enumerate(tokens, first_row):
            self._scores.append(wire.Score(row, token, params.top_logprobs))
            self._mode = params.logprobs_mode
        return range(first, len(self._scores))

    def add_forced(self, row: int, token: int, params: Params) -> int:
        """Scores a forced token as if it had been sampled. Returns the score's index."""
        self._request(row, params)
        return self.add_scores(row, array("i", [token]), params).start

    def add_sample(self, index: int, row: int, params: Params) -> None:
        self._samples[index] = row, params.sampled_top_logprobs
        self._request(row, params)
        if params.beam:
            self._beam_samples.append(index)
        else:
            self._mode = params.logprobs_mode

    def pack(self, message: pb.Step) -> None:
        if self._scores:
            message.scores = pack_records(self._scores)
        if self._requested:
            counts = [len(each) // 4 for each in self._requested.values()]
            rows = np.repeat(np.array(list(self._requested), np.int32), counts)
            message.requested_logprobs = _pairs(rows.tobytes(), self._requested_ids)
        if self._mode != DEFAULT_MODE:
            message.logprobs_mode = self._mode
            message.raw_samples = pack_ints(self._beam_samples)

    def fits(self, result: pb.StepResult, vocab_size: int) -> bool:
        ids = result.logprob_ids
        if not (self._scores or self._samples):
            return not (ids or result.logprobs or result.requested_logprobs)
        return (
            len(ids) == len(result.logprobs) == 4 * sum(top + 1 for _, top in self._positions())
            and len(result.requested_logprobs) == len(self._requested_ids)
            and all_within(ids, 0, vocab_size)
        )

    def read(self, result: pb.StepResult) -> StepLogprobs:
        if not (self._scores or self._samples):
            return NONE_WANTED
        positions = self._positions()
        pairs = _pairs(result.logprob_ids, result.logprobs)
        entries = _split(pairs, [top + 1 for _, top in positions])
        if self._requested:  # the requested tokens replace the likeliest ones
            pairs = _pairs(self._requested_ids, result.requested_logprobs)
            parts = _split(pairs, [len(each) // 4 for each in self._requested.values()])
            by_row = dict(zip(self._requested, parts, strict=True))
            entries = [
                entry[: LOGPROB_PAIR.size] + by_row[row] if row in by_row else entry
                for entry, (row, _) in zip(entries, positions, strict=True)
            ]
        count = len(self._scores)
        return StepLogprobs(entries[:count], dict(zip(self._samples, entries[count:], strict=True)))

    @property
    def _requested_ids(self) -> bytes:
        return b"".join(self._requested.values())

    def _request(self, row: int, params: Params) -> None:
        if params.logprob_token_ids:
            self._requested[row] = params.logprob_token_ids

    def _positions(self) -> list[tuple[int, int]]:
        """The row and the number of top logprobs of each entry, in the result's order."""
        return [
            *((score.row, score.top_logprobs) for score in self._scores),
            *self._samples.values(),
        ]


NONE_WANTED = StepLogprobs([], {})


def _pairs(first: bytes, second: bytes) -> bytes:
    """Interleaves two arrays of 4-byte values."""
    return np.stack([wire.ints(first), wire.ints(second)], axis=1).tobytes()


def _split(pairs: bytes, counts: list[int]) -> list[bytes]:
    ends = accumulate((count * LOGPROB_PAIR.size for count in counts), initial=0)
    return [pairs[start:end] for start, end in pairwise(ends)]
