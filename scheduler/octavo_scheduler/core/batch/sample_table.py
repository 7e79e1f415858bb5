"""Each row's sampling settings and random numbers, from which a step's samples are made."""

import numpy as np
from numpy.typing import NDArray

from octavo_common import wire
from octavo_scheduler.core.request.draws import DRAWS_IN_DIGEST, draws
from octavo_scheduler.core.request.state import Sequence

# A window starts at a whole digest, so at least 64 of its draws lie ahead. Its size also sets how
# often a row publishes its blocks and charges its team, even if the row is greedy.
_WINDOW = 64 + DRAWS_IN_DIGEST


class SampleTable:
    """Keeps a `wire.Sample` for each row, and the draws for a window of the row's positions."""

    def __init__(self, num_rows: int) -> None:
        self.records = np.zeros(num_rows, wire.SAMPLE)
        self._draws = np.zeros((num_rows, _WINDOW), np.float32)
        self._origins = np.zeros(num_rows, np.intp)  # origin + position indexes the flat `_draws`
        self.window_ends = [0] * num_rows
        self._keys: list[tuple[int, int] | None] = [None] * num_rows  # (seed, choice), or greedy

    def add(self, sequence: Sequence) -> None:
        params = sequence.request.params
        sampling = params.sampling
        self.records[sequence.row] = wire.Sample(
            sequence_id=sequence.id, top_logprobs=params.sampled_top_logprobs, **sampling.filters
        )
        self.window_ends[sequence.row] = 0
        self._keys[sequence.row] = (
            (sampling.seed, sequence.choice) if sampling.temperature else None
        )

    def cover(self, row: int, position: int, end: int) -> bool:
        """Moves the window to `position`, unless it holds all up to `end`. True if it moved."""
        window_end = self.window_ends[row]
        if window_end - _WINDOW <= position < window_end and end <= window_end:
            return False
        start = position - position % DRAWS_IN_DIGEST
        key = self._keys[row]
        self._draws[row] = draws(*key, start, start + _WINDOW) if key else 0
        self._origins[row] = row * _WINDOW - start
        self.window_ends[row] = start + _WINDOW
        return True

    def draw(self, row: int, position: int) -> float:
        self.cover(row, position, position)
        return self._draws.item(self._origins.item(row) + position)

    def draws(self, rows: NDArray[np.intp], positions: NDArray[np.int32]) -> NDArray[np.float32]:
        """Each row's draw for a position within its window."""
        return self._draws.take(self._origins[rows] + positions)
