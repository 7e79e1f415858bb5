"""Swaps and copies KV blocks, before a step's forward pass."""

import torch
from torch import Tensor

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step
from octavo_kernels.interface import KVCache
from octavo_worker.batching import upload

_SWAP_BYTES = 64 << 20  # at a time, since each batch passes through a temporary


class BlockMover:
    def __init__(self, cache: KVCache, num_swap_blocks: int) -> None:
        self._cache, blocks = cache, cache.blocks
        self._host = torch.empty((num_swap_blocks, *blocks.shape[1:]), dtype=blocks.dtype)
        self._batch_size = max(1, _SWAP_BYTES // (blocks[0].numel() * blocks.itemsize))

    def run(self, step: Step) -> None:
        """In this order, because each may overwrite blocks that the one before has read."""
        blocks = self._cache.blocks
        self._swap(step.swaps_out, blocks, self._host)
        self._swap(step.swaps_in, self._host, blocks)
        if step.copies:
            sources, targets = upload(wire.ints(step.copies).reshape(-1, 2).T, blocks.device)
            self._cache.copy_blocks(sources, targets)

    def _swap(self, moves: bytes, source: Tensor, target: Tensor) -> None:
        pairs = wire.ints(moves).reshape(-1, 2)
        for start in range(0, len(pairs), self._batch_size):
            origins, destinations = pairs[start : start + self._batch_size].T
            moved = source[upload(origins, source.device)].to(target.device)
            target[upload(destinations, target.device)] = moved
