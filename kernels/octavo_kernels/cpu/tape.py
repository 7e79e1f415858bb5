"""Records the kernel calls of a forward pass and replays them, like a CUDA graph for the CPU.

Each kernel streams weights through the processor's caches and evicts the interpreter, so the Python
between kernels would take a third of a one-token step. Replay skips it. This works because a pass
always makes the same calls. A recording has buffers for a power of two of rows, and its kernels
compute only the rows that a step has.
"""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from octavo_kernels.cpu import _native
from octavo_kernels.host_arrays import array_of, tensor_of
from octavo_kernels.interface.cache import Batch, KVCache
from octavo_kernels.interface.graphs import Forward
from octavo_kernels.lora import Adapters, MatrixAdapters

Call = Callable[[int], object]  # takes the number of rows to compute


class Recording(NamedTuple):
    """Calls that compute `result` again, in place."""

    calls: list[Call]
    result: NDArray[np.float32]


# What layers do with tensors. None of it reads or writes a value.
_BOOKKEEPING = {
    "__get__", "__len__", "data_ptr", "detach", "empty", "empty_like", "float", "numpy", "view",
}  # fmt: skip


class _NoPlainTorch(TorchFunctionMode):
    """Raises on any torch code that a replay would skip, and whose result would so be stale."""

    is_in_call = False

    def __torch_function__(
        self, function: Any, _types: Any, arguments: Any = (), settings: Any = None
    ) -> Any:
        name = function.__name__
        converts = name == "float" and arguments[0].dtype != torch.float32
        if not self.is_in_call and (converts or name not in _BOOKKEEPING):
            raise RuntimeError(
                f"a forward pass called torch's {name}, which a replay would skip: "
                "use a layer, or Backend.call"
            )
        return function(*arguments, **settings or {})


class Tape:
    """Runs kernels and allocates their outputs. During `record`, it also keeps the calls."""

    def __init__(self) -> None:
        self._calls: list[Call] | None = None
        self._rows = sys.maxsize
        self._guard = _NoPlainTorch()
        self._free_buffers = defaultdict[tuple[int, int, torch.dtype], list[Tensor]](list)

    def call(self, kernel: Call) -> None:
        """Runs a kernel, and adds it to the recording if one is in progress."""
        self._guard.is_in_call = True
        try:
            kernel(self._rows)
        finally:
            self._guard.is_in_call = False
        if self._calls is not None:
            self._calls.append(kernel)

    def output(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocates a kernel's output."""
        if self._calls is None and dtype == torch.float32:
            return tensor_of(np.empty((rows, width), np.float32))  # quicker than torch's
        if self._calls is None:
            return torch.empty((rows, width), dtype=dtype)
        # Once the model drops the tensor, later calls reuse its buffer.
        free = self._free_buffers[rows, width, dtype]
        buffer = free.pop() if free else torch.empty((rows, width), dtype=dtype)
        tensor = buffer.detach()
        weakref.finalize(tensor, free.append, buffer)
        return tensor

    def record(self, run: Callable[[], Tensor], rows: int) -> Recording:
        """Calls `run`, whose kernels then compute only their first `rows` rows."""
        calls = self._calls = []
        self._rows = rows
        try:
            with self._guard:
                result = run().numpy()
        finally:
            self._calls = None
            self._rows = sys.maxsize
        return Recording(_chained(calls), result)


def _chained(calls: list[Call]) -> list[Call]:
    """Joins each run of consecutive C++ kernels into one call."""
    joined: list[Call] = []
    for kind, group in groupby(calls, type):
        run: list[Any] = list(group)
        joined += [_native.chain(run)] if kind is _native.BoundKernel else run
    return joined


class Replayer:
    """Runs a forward pass: records it once for each power of two of rows, and then replays it."""

    def __init__(
        self, tape: Tape, forward: Forward, cache: KVCache, adapters: Adapters[MatrixAdapters]
    ) -> None:
        self._adapters = adapters
        self._tape = tape
        self._forward = forward
        self._cache = cache
        # Both by their number of rows. The inputs are token ids and positions.
        self._inputs: dict[int, NDArray[np.int32]] = {}
        self._recordings: dict[int, Recording] = {}

    def __call__(self, token_ids: Tensor, batch: Batch) -> Tensor:
        rows = len(array_of(token_ids))
        size = 1 << (rows - 1).bit_length()
        attention = self._cache.attention(batch)
        self._adapters.select(batch.adapter_slots)
        if size not in self._inputs:
            self._inputs[size] = np.zeros((2, size), np.int32)
        inputs = self._inputs[size]
        inputs[0, :rows] = array_of(token_ids)
        inputs[1, :rows] = array_of(batch.positions)
        if size in self._recordings:
            for call in self._recordings[size].calls:
                call(rows)
        else:
            ids, positions = torch.from_numpy(inputs)
            run = partial(self._forward, ids, positions, attention)
            self._recordings[size] = self._tape.record(run, rows)
        return tensor_of(self._recordings[size].result[:rows])
