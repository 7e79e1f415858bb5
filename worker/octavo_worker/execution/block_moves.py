"""Swaps and copies KV blocks, before a step's forward pass.

Swaps pass through a transit buffer on the device. The main stream moves blocks between it and the
cache, and a side stream between it and pinned host memory. So a swapped-out block can be reused as
soon as it is in transit, while its slow trip overlaps the forward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step
from octavo_kernels.interface import KVCache
from octavo_worker.execution.staging import Arrays, Tensors

_TRANSIT_BYTES = 64 << 20


def move_arrays(step: Step) -> Arrays:
    arrays: Arrays = {
        "swapped_out": wire.ints(step.swaps_out)[::2].astype(np.int64),
        "swapped_in": wire.ints(step.swaps_in)[1::2].astype(np.int64),
        "copy_sources": wire.ints(step.copies)[::2],
        "copy_targets": wire.ints(step.copies)[1::2],
    }
    return {name: array for name, array in arrays.items() if len(array)}


class BlockMover:
    def __init__(self, cache: KVCache, num_swap_blocks: int) -> None:
        self._cache, block = cache, cache.blocks[0]
        pinned = block.is_cuda and num_swap_blocks > 0
        self._host = torch.empty(
            (num_swap_blocks, *block.shape), dtype=block.dtype, pin_memory=pinned
        )
        room = max(1, _TRANSIT_BYTES // (block.numel() * block.itemsize))
        self._transit = block.new_empty((min(room, num_swap_blocks), *block.shape))
        self._side = torch.cuda.Stream(block.device) if block.is_cuda else None  # type: ignore[no-untyped-call]

    def run(self, step: Step, staged: Tensors) -> None:
        """In this order, because each may overwrite blocks that the one before has read."""
        blocks = self._cache.blocks
        for places, ids in self._batches(step.swaps_out, 1, staged.get("swapped_out")):
            self._await_side_stream()
            torch.index_select(blocks, 0, ids, out=self._transit[: len(ids)])
            with self._on_side_stream():
                for place, block in zip(places, self._transit, strict=False):
                    self._host[place].copy_(block, non_blocking=True)
        for places, ids in self._batches(step.swaps_in, 0, staged.get("swapped_in")):
            with self._on_side_stream():
                for place, block in zip(places, self._transit, strict=False):
                    block.copy_(self._host[place], non_blocking=True)
            self._await_side_stream()
            blocks.index_copy_(0, ids, self._transit[: len(ids)])
        if step.copies:
            self._cache.copy_blocks(staged["copy_sources"], staged["copy_targets"])

    def _batches(
        self, pairs: bytes, host_side: int, ids: Tensor | None
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Host places and cache blocks, as many at a time as transit holds."""
        if ids is not None:
            places, size = wire.ints(pairs)[host_side::2].tolist(), len(self._transit)
            for start in range(0, len(places), size):
                yield places[start : start + size], ids[start : start + size]

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        if self._side:
            self._side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side):  # None changes nothing
            yield

    def _await_side_stream(self) -> None:
        if self._side:
            torch.cuda.current_stream().wait_stream(self._side)
