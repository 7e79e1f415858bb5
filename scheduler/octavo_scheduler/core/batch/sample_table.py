"""Each row's sampling settings and random numbers, from which a step's samples are made."""

import numpy as np
from numpy.typing import NDArray

from octavo_common import wire
from octavo_scheduler.core.request.draws import PAGE, page_of_draws
from octavo_scheduler.core.request.state import Sequence

_NO_PAGE = -1
_PAGE = np.array(PAGE, np.int32)  # numpy would convert an int at every call


class SampleTable:
    """Keeps a `wire.Sample` for each row, and one page of the row's draws."""

    def __init__(self, num_rows: int) -> None:
        self._records = np.zeros(num_rows, wire.SAMPLE)
        self._draws = np.zeros((num_rows, PAGE), np.float32)
        self._pages = np.full(num_rows, _NO_PAGE, np.int32)
        self._keys: list[tuple[int, int] | None] = [None] * num_rows  # (seed, choice), or greedy

    def add(self, sequence: Sequence) -> None:
        params = sequence.request.params
        sampling = params.sampling
        self._records[sequence.row] = wire.Sample(
            row=0,
            sequence_id=sequence.id,
            draw=0,
            top_logprobs=params.sampled_top_logprobs,
            **sampling.filters,
        )
        self._pages[sequence.row] = _NO_PAGE
        self._keys[sequence.row] = (
            (sampling.seed, sequence.choice) if sampling.temperature else None
        )

    def records(
        self, rows: NDArray[np.intp], positions: NDArray[np.int32], token_rows: NDArray[np.int32]
    ) -> bytes:
        """The records that choose each row's token at a position, from a token row's logits."""
        pages, offsets = np.divmod(positions, _PAGE)
        draws = self._draws[rows, offsets]
        for index in (self._pages[rows] != pages).nonzero()[0].tolist():
            draws[index] = self._draw(rows.item(index), positions.item(index))
        records = self._records.take(rows)
        records["row"] = token_rows
        records["draw"] = draws
        return records.tobytes()

    def _draw(self, row: int, position: int) -> float:
        """The draw for a position, whose page becomes the row's page."""
        page, offset = divmod(position, PAGE)
        if self._pages.item(row) != page:
            self._pages[row] = page
            key = self._keys[row]
            self._draws[row] = page_of_draws(*key, page) if key else 0
        return self._draws.item(row, offset)
