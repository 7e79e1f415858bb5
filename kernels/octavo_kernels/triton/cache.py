"""The paged cache on a GPU."""

from array import array

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo_kernels.host_arrays import HostArray
from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.cache import (
    Attention,
    AttentionLayer,
    Batch,
    CacheShape,
    Heads,
    window_of,
)
from octavo_kernels.interface.recurrence import Recurrence
from octavo_kernels.reference.cache import TorchCache
from octavo_kernels.triton import recurrence
from octavo_kernels.triton.attention import Launch, PagedAttention
from octavo_kernels.triton.attention_tiles import Tiles
from octavo_kernels.triton.card import Card
from octavo_kernels.triton.kernels import kv_write
from octavo_kernels.triton.work_lists import WorkList, with_tables


class TritonCache(TorchCache):
    """A TorchCache whose writes, copies, attention and recurrence run as Triton kernels.

    Kernels find the cache through a table of addresses, so that CUDA graphs outlive `resize`.
    """

    def __init__(
        self,
        backend: Backend,
        shape: CacheShape,
        num_blocks: int,
        block_size: int,
        card: Card,
        tiles: dict[Heads, Tiles],
    ) -> None:
        # The addresses of each layer's keys and values, and then of the first two planes.
        self._addresses = torch.zeros(
            (len(shape.layers) + 1, 2), dtype=torch.int64, device=backend.device
        )
        super().__init__(backend, shape, num_blocks, block_size)
        self._card = card
        self.kernels = {
            heads: PagedAttention(backend, card, heads, own, block_size, self.blocks.shape[2])
            for heads, own in tiles.items()
        }
        self._readers = list(map(shape.reader_of, range(len(shape.layers))))

    def resize(self, num_blocks: int) -> None:
        super().resize(num_blocks)
        pairs = [*map(self._parts, range(len(self.shape.layers))), self._storage[:2]]
        self._addresses.copy_(torch.tensor([[each.data_ptr() for each in pair] for pair in pairs]))

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        words = self._storage.view(torch.int32)
        num_planes, *sizes = words.shape
        kv_write.copy_blocks[len(sources), num_planes](words, sources, targets, *sizes, TILE=1024)

    def plan(
        self, positions: HostArray, query_starts: HostArray, table_starts: HostArray
    ) -> NDArray[np.int32]:
        """The work lists end to end: each reader's for decodes, then any for longer chunks.

        Either all readers have a list for longer chunks or none does, so that few graphs are
        needed.
        """
        shape = self.shape
        split = {each: own.split(positions, query_starts) for each, own in self.kernels.items()}
        has_long = any(len(long.first_row) for _, long in split.values())
        starts_by_group = np.reshape(table_starts, (len(shape.kv_groups), -1))
        parts: list[NDArray[np.int32]] = []
        for kind in range(1 + has_long):
            planned = {}
            for group, heads in shape.readers:
                window = window_of(shape.kv_groups[group])
                for _, divider in self.kernels[heads].dividers()[kind : kind + 1]:
                    if (window, heads) not in planned:
                        work = divider.plan(split[heads][kind], window, len(positions))
                        planned[window, heads] = work
                    parts += with_tables(planned[window, heads], starts_by_group[group])
        return np.concatenate(parts)

    def launches(self, batch: Batch) -> list[list[Launch]]:
        """For each of the shape's readers, its launches with their parts of the batch's plan."""
        by_reader: list[list[Launch]] = [[] for _ in self.shape.readers]
        rest = batch.plan
        assert rest is not None
        for kind in range(2):
            for launches, (_, heads) in zip(by_reader, self.shape.readers, strict=True):
                for tile, divider in self.kernels[heads].dividers()[kind : kind + bool(len(rest))]:
                    sizes = divider.sizes(len(batch.positions))
                    lengths = sizes.lengths()
                    *parts, rest = torch.split(rest, [*lengths, len(rest) - sum(lengths)])
                    launches.append(Launch(tile, sizes, WorkList(*parts)))
        return by_reader

    def attention(self, batch: Batch, dtype: torch.dtype | None = None) -> Attention:
        """`dtype` is the output's type, if that differs from the activations'."""
        by_reader = self.launches(batch)

        def attend(layer: AttentionLayer, qkv: Tensor) -> Tensor:
            reader = self._readers[layer.index]
            group, heads = self.shape.readers[reader]
            kernels, addresses = self.kernels[heads], self._addresses[layer.index]
            output = qkv.new_empty((len(qkv), heads.num_heads * heads.head_size), dtype=dtype)
            kernels.write(output, qkv, layer, addresses, batch, group)
            for launch in by_reader[reader]:
                kernels.attend(output, qkv, layer, addresses, batch, launch)
            return output

        return attend

    def plan_states(
        self, chunks: "array[int]", saves: "array[int]", num_tokens: int
    ) -> NDArray[np.int32]:
        assert self.shape.state
        return recurrence.plan(self.shape.state, chunks, saves, num_tokens)

    def recurrence(self, batch: Batch) -> Recurrence:
        assert self.shape.state
        run = recurrence.TritonRecurrence(self._card, self.shape.state, self._layout, batch)
        # The closure holds this cache, since addresses alone would not keep the blocks allocated.
        return lambda layer, inputs: run(layer, inputs, self._addresses[-1])
