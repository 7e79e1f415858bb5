"""Records the kernel calls of a forward pass, to repeat them without the Python in between.

Each kernel streams weights through the caches, so the Python after it runs cold: a third of a
one-token step. A pass over a given number of tokens always makes the same calls on the same
buffers, which is also what a CUDA graph relies on.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo_kernels.interface import Batch, Forward, KVCache

MAX_ROWS = 64  # above this, the kernels' own time hides Python's

Buffer = NDArray[np.float32]


class Tape:
    def __init__(self) -> None:
        self._calls: list[Callable[[], None]] | None = None
        self._spare: defaultdict[int, list[Buffer]] = defaultdict(list)  # by width

    def call(self, kernel: Callable[[], None]) -> None:
        kernel()
        if self._calls is not None:
            self._calls.append(kernel)

    def output(self, rows: int, width: int) -> tuple[Buffer, Tensor]:
        """Room for a kernel's result: as the kernel writes it, and as the model holds it."""
        if self._calls is None:
            array = np.empty((rows, width), np.float32)
            return array, torch.from_numpy(array)
        # Once the model lets go of a result, later calls and other recordings reuse its buffer.
        spare = self._spare[width]
        buffer = spare.pop() if spare else np.empty((MAX_ROWS, width), np.float32)
        tensor = torch.from_numpy(buffer[:rows])
        weakref.finalize(tensor, spare.append, buffer)
        return buffer[:rows], tensor

    def record(self, run: Callable[[], Tensor]) -> tuple[Buffer, list[Callable[[], None]]]:
        """Runs `run`. Gives its result, and the calls that will compute that result again."""
        calls = self._calls = []
        try:
            return run().numpy(), calls
        finally:
            self._calls = None


class Replayer:
    """A forward pass that is recorded the first time that it meets each number of tokens."""

    def __init__(self, tape: Tape, forward: Forward, cache: KVCache) -> None:
        self._tape, self._forward, self._cache = tape, forward, cache
        self._inputs = np.zeros((2, MAX_ROWS), np.int32)  # token ids and positions
        self._recordings: dict[int, tuple[Buffer, list[Callable[[], None]]]] = {}

    def __call__(self, token_ids: Tensor, batch: Batch) -> Tensor:
        rows, attention = len(token_ids), self._cache.attention(batch)
        if rows > MAX_ROWS:
            return self._forward(token_ids, batch.positions, attention)
        self._inputs[:, :rows] = token_ids.numpy(), batch.positions.numpy()
        if rows in self._recordings:
            for call in self._recordings[rows][1]:
                call()
        else:
            ids, positions = torch.from_numpy(self._inputs[:, :rows])
            run = partial(self._forward, ids, positions, attention)
            self._recordings[rows] = self._tape.record(run)
        return torch.from_numpy(self._recordings[rows][0])
