"""Moves a step's arrays to the device in one transfer, and its results back in another.

`HostStaging` has the same methods for a CPU, where nothing moves.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo_common import wire
from octavo_kernels.host_arrays import HostArray, array_of, tensor_of

Arrays = Mapping[str, HostArray]
Tensors = Mapping[str, Tensor]

_ALIGNMENT = 16  # bytes; Triton recompiles a kernel when a pointer's alignment changes
_DTYPES: dict[type, torch.dtype] = {np.uint8: torch.uint8, np.float32: torch.float32}
_DTYPES |= {np.int32: torch.int32, np.int64: torch.int64}
_KEPT_VIEWS = 256
_FIRST_PENDING = wire.pending_token(0)


class Staging:
    """A persistent device buffer that receives a step's input arrays.

    Arrays are packed in order, so an array's address depends only on the sizes of those before it.
    CUDA graphs rely on that, because they replay with fixed addresses.
    """

    def __init__(self, device: torch.device, capacity: int) -> None:
        self._buffer = torch.zeros(capacity, dtype=torch.uint8, device=device)
        self._capacity = capacity
        # Most steps have the last one's layout, and making a view takes longer than filling it.
        self._view = lru_cache(_KEPT_VIEWS)(partial(_view_of, self._buffer))

    def upload(self, arrays: Arrays) -> Tensors:
        """Starts an asynchronous copy to the device, and returns a device tensor for each array.

        The tensors are valid until the stream reaches the next upload, which overwrites them.
        """
        sources = list(map(np.asarray, arrays.values()))
        size = sum(map(_padded_size, sources))
        view: Callable[[int, int, type], Tensor] = self._view
        if size > self._capacity:  # such a step has a buffer of its own
            view = partial(_view_of, self._buffer.new_empty(size))
        target = view(0, size, np.uint8)
        # Safe to drop on return: torch reuses pinned memory only after copies from it finish.
        host = torch.empty(size, dtype=torch.uint8, pin_memory=target.is_cuda)
        packed = host.numpy()
        tensors = {}
        start = 0
        for name, array in zip(arrays, sources, strict=True):
            end = start + array.nbytes
            packed[start:end].view(array.dtype)[:] = array
            tensors[name] = view(start, end, array.dtype.type)
            start += _padded_size(array)
        target.copy_(host, non_blocking=True)
        return tensors

    def resolve_pending(self, token_ids: Tensor, on_host: HostArray, sampled: Tensor) -> None:
        """Replaces each pending token with what the previous step sampled, on the device.

        A row that got NO_TOKEN has failed, and its next result is dropped: any token will do.
        """
        count = np.count_nonzero(np.less(on_host, 0))
        if not count:
            return
        if on_host[:count].tolist() == list(map(wire.pending_token, range(count))):  # usually
            torch.clamp(sampled[:count], min=0, out=token_ids[:count])
            return
        samples = (_FIRST_PENDING - token_ids).clamp(min=0)
        token_ids.copy_(torch.where(token_ids < 0, sampled[samples].clamp(min=0), token_ids))

    def download(self, tensors: Tensors) -> "Download":
        return Download(tensors, self._buffer.device)


class Download:
    """An asynchronous copy of tensors to the host. Their elements must be 4 bytes wide."""

    def __init__(self, tensors: Tensors, device: torch.device) -> None:
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        pieces = [tensor.view(torch.int32).flatten() for tensor in tensors.values()]
        joined = torch.cat(pieces) if pieces else torch.empty(0, dtype=torch.int32, device=device)
        self._host = joined.to("cpu", non_blocking=True)  # into pinned memory
        self._copied_event = _recorded_event(joined.device)

    def is_done(self) -> bool:
        return self._copied_event is None or self._copied_event.query()

    def arrays(self) -> dict[str, NDArray[np.int32]]:
        """Waits for the copy, and returns each tensor's bits as int32.

        This is the only place where a step waits for the device.
        """
        if self._copied_event:
            self._copied_event.synchronize()
        rest = self._host.numpy()
        arrays = {}
        for name, shape in self._shapes.items():
            arrays[name], rest = rest[: shape.numel()].reshape(shape), rest[shape.numel() :]
        return arrays


class HostStaging:
    """`Staging` for a CPU, where nothing need be transferred.

    A step evicts torch's and numpy's code from the processor's caches, and each of their functions
    then takes tens of microseconds. So this refills the last step's tensors through memoryviews.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, tuple[Tensor, memoryview]] = {}

    def upload(self, arrays: Arrays) -> Tensors:
        """A name must always have the same data type."""
        tensors = {}
        for name, values in arrays.items():
            buffer = self._buffers.get(name)
            if buffer and len(buffer[1]) == len(values):
                buffer[1][:] = values  # type: ignore[assignment]
            else:
                copy = np.array(values)
                buffer = self._buffers[name] = tensor_of(copy), copy.data
            tensors[name] = buffer[0]
        return tensors

    def resolve_pending(self, token_ids: Tensor, on_host: HostArray, sampled: Tensor) -> None:
        tokens, chosen = array_of(token_ids).data, array_of(sampled).data
        for row, token in enumerate(on_host):
            if token < 0:
                tokens[row] = max(chosen[_FIRST_PENDING - token], 0)

    def download(self, tensors: Tensors) -> "HostDownload":
        return HostDownload(tensors)


class HostDownload(NamedTuple):
    """A `Download` of tensors that are on the host already."""

    tensors: Tensors

    def is_done(self) -> bool:
        return True

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: array_of(tensor) for name, tensor in self.tensors.items()}


def progress_mark(device: torch.device) -> Callable[[], bool]:
    """Returns a function that tells, without waiting, if the work queued so far is done."""
    event = _recorded_event(device)
    return event.query if event else lambda: True


def _recorded_event(device: torch.device) -> torch.Event | None:
    event = torch.Event(device) if device.type == "cuda" else None
    if event:
        event.record()
    return event


def _view_of(buffer: Tensor, start: int, end: int, dtype: type) -> Tensor:
    return buffer[start:end].view(_DTYPES[dtype])


def _padded_size(array: NDArray[Any]) -> int:
    return array.nbytes + -array.nbytes % _ALIGNMENT
