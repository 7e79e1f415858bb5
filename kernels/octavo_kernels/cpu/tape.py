"""Records the kernel calls of a forward pass and replays them, like a CUDA graph for the CPU.

Each kernel streams weights through the processor's caches and evicts the interpreter, so the Python
between kernels would take a third of a one-token step. Replay skips it. This works because a pass
always makes the same calls. A recording has buffers for a power of two of rows, and its kernels
compute only the rows that a step has.
"""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
from octavo_kernels.interface.graphs import Context, Forward, Inputs
from octavo_kernels.interface.layers import Op
from octavo_kernels.lora import Adapters, MatrixAdapters

Call = Callable[[int], object]  # takes the number of rows to compute


class Recording(NamedTuple):
    """Calls that compute `result` again, in place."""

    calls: list[Call]
    result: NDArray[np.float32]


# The torch functions that layers call. None of them reads or writes a tensor's values.
_BOOKKEEPING = {"__get__", "__len__", "data_ptr", "detach", "empty", "numpy", "view"}


class _TorchGuard(TorchFunctionMode):
    """Raises on any torch code that a replay would skip, which would leave its result stale."""

    _is_lifted = False

    @contextmanager
    def lifted(self) -> Iterator[None]:
        self._is_lifted = True
        try:
            yield
        finally:
            self._is_lifted = False

    def __torch_function__(
        self, function: Any, _types: Any, arguments: Any = (), settings: Any = None
    ) -> Any:
        name = function.__name__
        if not (self._is_lifted or name in _BOOKKEEPING):
            raise RuntimeError(
                f"a forward pass called torch's {name}, which a replay would skip: "
                "use a layer, or Backend.op"
            )
        return function(*arguments, **settings or {})


class Tape:
    """Runs kernels and allocates their outputs. During `record`, it also keeps the calls."""

    def __init__(self) -> None:
        self._calls: list[Call] | None = None
        self._rows = sys.maxsize
        self._guard = _TorchGuard()
        self._free_buffers = defaultdict[tuple[tuple[int, ...], torch.dtype], list[Tensor]](list)

    def call(self, kernel: _native.BoundKernel) -> None:
        """Runs a kernel, and adds it to the recording if one is in progress."""
        kernel(self._rows)
        if self._calls is not None:
            self._calls.append(kernel)

    def op(self, function: Op, *inputs: Tensor) -> Tensor:
        """Runs torch code as `call` runs a kernel. A new result is copied to a fixed buffer."""
        with self._guard.lifted():
            aliases = [each.detach() for each in inputs]  # so the recording keeps no input's buffer

            def compute(rows: int) -> Tensor:
                return function(*[each[:rows] for each in aliases])

            arguments = [each[: self._rows] for each in aliases]
            result = function(*arguments)
            replay: Call = compute
            output = next(
                (x for x, own in zip(inputs, arguments, strict=True) if own is result), None
            )
            if output is None:
                shape = len(inputs[0]), *result.shape[1:]
                if result.is_floating_point():
                    output = self._buffer(shape, torch.float32)
                else:  # a lookup checks the ids in spare rows too
                    output = result.new_zeros(shape)
                target = output.detach()
                target[: self._rows] = result
                replay = lambda rows: target[:rows].copy_(compute(rows))  # noqa: E731
        if self._calls is not None:
            self._calls.append(replay)
        return output

    def output(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocates a kernel's output."""
        if self._calls is None and dtype == torch.float32:
            return tensor_of(np.empty((rows, width), np.float32))  # quicker than torch's
        return self._buffer((rows, width), dtype)

    def _buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """In a recording, later calls reuse the tensor's memory once the model drops the tensor."""
        if self._calls is None:
            return torch.empty(shape, dtype=dtype)
        free = self._free_buffers[shape, dtype]
        buffer = free.pop() if free else torch.empty(shape, dtype=dtype)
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
    for kind, consecutive in groupby(calls, type):
        run: list[Any] = list(consecutive)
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
        # Both by the number of rows that they have room for.
        self._inputs: dict[int, tuple[memoryview, memoryview]] = {}  # token ids and positions
        self._recordings: dict[int, Recording] = {}
        self._results: dict[
            int, Tensor
        ] = {}  # views of those recordings' results, by a step's rows

    def __call__(self, token_ids: Tensor, batch: Batch) -> Tensor:
        tokens = array_of(token_ids).data
        rows = len(tokens)
        size = 1 << (rows - 1).bit_length()
        context = Context.of(self._cache, batch)
        self._adapters.select(batch.adapter_slots)
        if size not in self._inputs:
            self._inputs[size] = np.zeros(size, np.int32).data, np.zeros(size, np.int32).data
        buffers = self._inputs[size]
        buffers[0][:rows] = tokens
        buffers[1][:rows] = array_of(batch.positions).data
        if size in self._recordings:
            for call in self._recordings[size].calls:
                call(rows)
        else:
            inputs = Inputs(*(torch.from_numpy(np.asarray(each)) for each in buffers))
            self._recordings[size] = self._tape.record(
                partial(self._forward, inputs, context), rows
            )
        if rows not in self._results:
            self._results[rows] = tensor_of(self._recordings[size].result[:rows])
        return self._results[rows]
