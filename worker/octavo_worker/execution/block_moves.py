"""Swaps and copies KV blocks, before a step's forward pass.

Swaps pass through a bounce buffer on the device. The main stream copies between the KV cache and
that buffer, and a side stream copies between the buffer and pinned host memory. A swapped-out block
can be reused once it is in the buffer, and the slow copy to the host overlaps the forward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step
from octavo_kernels.host_arrays import HostArray
from octavo_kernels.interface.cache import KVCache
from octavo_worker.device.staging import Arrays, Tensors

_BOUNCE_BUFFER_BYTES = 64 << 20


def move_arrays(step: Step) -> dict[str, HostArray]:
    """Returns the KV cache block ids of a step's swaps and copies, to upload with its inputs."""
    arrays: Arrays = {
        "swapped_out": wire.ints(step.swaps_out)[::2].astype(np.int64),
        "swapped_in": wire.ints(step.swaps_in)[1::2].astype(np.int64),
        "copy_sources": wire.ints(step.copies)[::2],
        "copy_targets": wire.ints(step.copies)[1::2],
    }
    return {name: array for name, array in arrays.items() if len(array)}


class BlockMover:
    """Owns the swap space in host memory, and runs each step's block swaps and copies."""

    def __init__(self, cache: KVCache, num_swap_blocks: int) -> None:
        self._cache = cache
        block = cache.blocks[0]
        pinned = block.is_cuda and num_swap_blocks > 0
        self._host = torch.empty(
            (num_swap_blocks, *block.shape), dtype=block.dtype, pin_memory=pinned
        )
        capacity = max(1, _BOUNCE_BUFFER_BYTES // (block.numel() * block.itemsize))
        self._bounce = block.new_empty((min(capacity, num_swap_blocks), *block.shape))
        self._side = torch.cuda.Stream(block.device) if block.is_cuda else None  # type: ignore[no-untyped-call]

    def run(self, step: Step, staged: Tensors) -> None:
        """Swaps out, swaps in, then copies. `staged` holds `move_arrays(step)` on the device.

        The order matters, because each phase may overwrite blocks that an earlier one reads.
        """
        blocks = self._cache.blocks
        for host_ids, ids in self._batches(step.swaps_out, 1, staged.get("swapped_out")):
            self._await_side_stream()
            torch.index_select(blocks, 0, ids, out=self._bounce[: len(ids)])
            with self._on_side_stream():
                for host_id, block in zip(host_ids, self._bounce, strict=False):
                    self._host[host_id].copy_(block, non_blocking=True)
        for host_ids, ids in self._batches(step.swaps_in, 0, staged.get("swapped_in")):
            with self._on_side_stream():
                for host_id, block in zip(host_ids, self._bounce, strict=False):
                    block.copy_(self._host[host_id], non_blocking=True)
            self._await_side_stream()
            blocks.index_copy_(0, ids, self._bounce[: len(ids)])
        if step.copies:
            self._cache.copy_blocks(staged["copy_sources"], staged["copy_targets"])

    def _batches(
        self, pairs: bytes, host_column: int, ids: Tensor | None
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Yields (host block ids, cache block ids) in batches that fit the bounce buffer.

        `host_column` says which member of each pair is the host block.
        """
        if ids is not None:
            host_ids = wire.ints(pairs)[host_column::2].tolist()
            size = len(self._bounce)
            for start in range(0, len(host_ids), size):
                yield host_ids[start : start + size], ids[start : start + size]

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """Queues work on the side stream, to start after the main stream's work so far."""
        if self._side:
            self._side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side):  # does nothing on a CPU, where there is no stream
            yield

    def _await_side_stream(self) -> None:
        """Makes the main stream wait for the side stream. It does not block the host."""
        if self._side:
            torch.cuda.current_stream().wait_stream(self._side)
