"""The logprobs of a request's `logprob_token_ids`, which replace those of the likeliest tokens."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from octavo_common import wire
from octavo_scheduler.outputs import LOGPROB_PAIR, Logprobs


class RequestedLogprobs:
    """What one step asks for: some tokens' logprobs at each of some rows."""

    def __init__(self) -> None:
        self._token_ids: dict[int, bytes] = {}  # int32, by row

    @property
    def num_bytes(self) -> int:
        """The size of the worker's answer."""
        return sum(map(len, self._token_ids.values()))

    def add(self, row: int, token_ids: bytes) -> None:
        if token_ids:
            self._token_ids[row] = token_ids

    def pack(self) -> bytes:
        """As in worker.proto's `Step`."""
        if not self._token_ids:
            return b""
        counts = [len(each) // 4 for each in self._token_ids.values()]
        rows = np.repeat(np.array(list(self._token_ids), np.int32), counts)
        return np.stack([rows, self._all_token_ids()], axis=1).tobytes()

    def put_into(
        self, entries: Iterable[Logprobs], rows: Iterable[int], answer: bytes
    ) -> Iterator[Logprobs]:
        """Each row's entry, with any requested tokens after the entry's own token."""
        pairs = np.stack([self._all_token_ids(), wire.ints(answer)], axis=1).tobytes()
        sizes = [2 * len(each) for each in self._token_ids.values()]
        spans = zip(self._token_ids, sizes, accumulate(sizes), strict=True)
        by_row = {row: pairs[end - size : end] for row, size, end in spans}
        for entry, row in zip(entries, rows, strict=True):
            yield entry[: LOGPROB_PAIR.size] + by_row[row] if row in by_row else entry

    def _all_token_ids(self) -> NDArray[np.int32]:
        return wire.ints(b"".join(self._token_ids.values()))
