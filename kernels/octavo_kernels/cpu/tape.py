"""Records the kernel calls of a forward pass and replays them, like a CUDA graph for the CPU.

Each kernel streams weights through the processor's caches and evicts the interpreter, so the Python
between kernels takes a third of a one-token step. Replay skips it. This works because a pass over a
given number of tokens always makes the same calls on the same buffers.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo_kernels.cpu import _native
from octavo_kernels.interface import Batch, Forward, KVCache

MAX_ROWS = 64  # larger steps are not recorded: Python's overhead is small beside their kernels

Buffer = NDArray[np.float32]


class Tape:
    """Runs kernels and allocates their outputs. During `record`, it also keeps the calls."""

    def __init__(self) -> None:
        self._calls: list[Callable[[], None]] | None = None
        self._free_buffers: defaultdict[int, list[Buffer]] = defaultdict(list)  # by width

    def call(self, kernel: Callable[[], None]) -> None:
        """Runs a kernel, and adds it to the recording if one is in progress."""
        kernel()
        if self._calls is not None:
            self._calls.append(kernel)

    def output(self, rows: int, width: int) -> tuple[Buffer, Tensor]:
        """Allocates a kernel's output. Returns an array and a tensor that share it."""
        if self._calls is None:
            array = np.empty((rows, width), np.float32)
            return array, torch.from_numpy(array)
        # Once the model drops the tensor, later calls and other recordings reuse its buffer.
        free = self._free_buffers[width]
        buffer = free.pop() if free else np.empty((MAX_ROWS, width), np.float32)
        tensor = torch.from_numpy(buffer[:rows])
        weakref.finalize(tensor, free.append, buffer)
        return buffer[:rows], tensor

    def record(self, run: Callable[[], Tensor]) -> tuple[Buffer, list[Callable[[], None]]]:
        """Calls `run`. Returns its result, and the calls that recompute that result in place."""
        calls = self._calls = []
        try:
            return run().numpy(), _chained(calls)
        finally:
            self._calls = None


def _chained(calls: list[Callable[[], None]]) -> list[Callable[[], None]]:
    """Joins each run of consecutive C++ kernels into one call."""
    joined: list[Callable[[], None]] = []
    for kind, group in groupby(calls, type):
        run: list[Any] = list(group)
        joined += [_native.chain(run)] if kind is _native.BoundKernel else run
    return joined


class Replayer:
    """Runs a forward pass: records it once for each number of tokens, and then replays it."""

    def __init__(self, tape: Tape, forward: Forward, cache: KVCache) -> None:
        self._tape = tape
        self._forward = forward
        self._cache = cache
        self._inputs = np.zeros((2, MAX_ROWS), np.int32)  # token ids and positions
        self._recordings: dict[int, tuple[Buffer, list[Callable[[], None]]]] = {}

    def __call__(self, token_ids: Tensor, batch: Batch) -> Tensor:
        rows = len(token_ids)
        attention = self._cache.attention(batch)
        if rows > MAX_ROWS:
            return self._forward(token_ids, batch.positions, attention)
        self._inputs[0, :rows] = token_ids.numpy()
        self._inputs[1, :rows] = batch.positions.numpy()
        if rows in self._recordings:
            for call in self._recordings[rows][1]:
                call()
        else:
            ids, positions = torch.from_numpy(self._inputs[:, :rows])
            run = partial(self._forward, ids, positions, attention)
            self._recordings[rows] = self._tape.record(run)
        return torch.from_numpy(self._recordings[rows][0])
