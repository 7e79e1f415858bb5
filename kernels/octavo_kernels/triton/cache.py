"""The KV cache on a GPU: plans attention, and launches it."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from octavo_kernels.host_arrays import HostArray
from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.cache import (
    Attention,
    AttentionLayer,
    AttentionShape,
    Batch,
    window_of,
)
from octavo_kernels.reference.cache import TorchCache
from octavo_kernels.triton import work_lists
from octavo_kernels.triton.attention_tiles import DECODE_ROWS, Tile, Tiles, head_tile
from octavo_kernels.triton.card import Card
from octavo_kernels.triton.kernels import attention, kv_write
from octavo_kernels.triton.work_lists import Chunks, WorkDivider, WorkList

_KV_WRITE_HEADS = 16  # heads for each program of rope_and_write
_NUM_COUNTERS = 1 << 16  # for `arrives_last`: one for each partial result of each KV head


class _Launch(NamedTuple):
    """One launch of attention in one KV group."""

    tile: Tile
    sizes: work_lists.Sizes
    work: WorkList[Tensor]


class TritonCache(TorchCache):
    """A TorchCache whose writes, copies and attention run as Triton kernels.

    Decodes are launched apart from longer chunks, since each kind has its own tile. Kernels
    find the cache through a table of addresses, so that CUDA graphs outlive `resize`.
    """

    def __init__(
        self,
        backend: Backend,
        shape: AttentionShape,
        num_blocks: int,
        block_size: int,
        card: Card,
        tiles: Tiles,
    ) -> None:
        # For each layer: the addresses of its keys and of its values.
        self._addresses = torch.zeros(
            (shape.layers_per_block, 2), dtype=torch.int64, device=backend.device
        )
        super().__init__(backend, shape, num_blocks, block_size)
        self._card = card
        self._deterministic = backend.is_batch_invariant
        self._counters = self._addresses.new_zeros(_NUM_COUNTERS, dtype=torch.int32)
        self._head_tile = head_tile(shape.head_size)
        self._heads_per_kv = shape.num_heads // shape.num_kv_heads
        self._layout = {
            "BLOCK_SIZE": block_size,
            "BLOCK_STRIDE": self._storage.shape[3],
            "KV_DTYPE": getattr(tl, str(backend.kv_dtype).removeprefix("torch.")),
        }
        self.tiles = tiles

    def resize(self, num_blocks: int) -> None:
        super().resize(num_blocks)
        addresses = [[each.data_ptr() for each in layer] for layer in self._storage]
        self._addresses.copy_(torch.tensor(addresses))

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        num_blocks, num_layers, _, block_values = self.blocks.shape
        kv_write.copy_blocks[(len(sources), 2 * num_layers)](
            self._storage, sources, targets, num_blocks, block_values, TILE=2048
        )

    def plan(
        self, positions: HostArray, query_starts: HostArray, table_starts: HostArray
    ) -> NDArray[np.int32]:
        """The work lists end to end: each KV group's for decodes, then any for longer chunks."""
        rows = np.asarray(query_starts, np.int64) * self._heads_per_kv
        first_positions = np.take(positions, query_starts[:-1]).astype(np.int64)
        chunks = Chunks(rows[:-1], np.diff(rows), first_positions, np.arange(len(first_positions)))
        is_long = (chunks.num_rows > self.tiles.decode.rows) & (self.tiles.prefill is not None)
        kinds = [~is_long, is_long] if is_long.any() else [~is_long]
        windows = list(map(window_of, self.shape.kv_groups))
        starts_by_group = np.reshape(table_starts, (len(windows), -1))
        parts: list[NDArray[np.int32]] = []
        for (_, divider), is_own in zip(self._dividers(), kinds, strict=False):
            own = chunks.where(is_own)
            by_window = {each: divider.plan(own, each, len(positions)) for each in set(windows)}
            for window, starts in zip(windows, starts_by_group, strict=True):
                parts += work_lists.with_tables(by_window[window], starts)
        return np.concatenate(parts)

    def attention(self, batch: Batch, dtype: torch.dtype | None = None) -> Attention:
        """`dtype` is the output's type, if that differs from the activations'."""
        return partial(self._launch, batch, self.launches(batch), dtype)

    def launches(self, batch: Batch) -> list[list[_Launch]]:
        """For each KV group, its launches with their parts of the batch's plan."""
        by_group: list[list[_Launch]] = [[] for _ in self.shape.kv_groups]
        rest = batch.plan
        assert rest is not None
        for tile, divider in self._dividers():
            sizes = divider.sizes(len(batch.positions))
            lengths = sizes.lengths()
            for launches in by_group if len(rest) else []:
                *parts, rest = torch.split(rest, [*lengths, len(rest) - sum(lengths)])
                launches.append(_Launch(tile, sizes, WorkList(*parts)))
        return by_group

    def _dividers(self) -> list[tuple[Tile, WorkDivider]]:
        kinds: list[type[WorkDivider]] = [work_lists.EqualShares, work_lists.LongestFirst]
        if self._deterministic:
            kinds = [work_lists.EqualSharesOfSegments, work_lists.LongestSegmentsFirst]
        return [
            (tile, kind(tile.rows, tile.keys, self._heads_per_kv, self._concurrency(tile)))
            for tile, kind in zip(self.tiles, kinds, strict=True)
            if tile
        ]

    def _concurrency(self, tile: Tile) -> int:
        return max(2, self._card.num_sms * tile.programs_per_sm // self.shape.num_kv_heads)

    def _launch(
        self,
        batch: Batch,
        by_group: list[list[_Launch]],
        dtype: torch.dtype | None,
        layer: AttentionLayer,
        qkv: Tensor,
    ) -> Tensor:
        num_heads, num_kv_heads, head_size = self.shape.heads
        group, index = self.shape.places[layer.index]
        addresses = self._addresses[index]
        output = qkv.new_empty((len(qkv), num_heads * head_size), dtype=dtype)
        kv_write.rope_and_write[(len(qkv), triton.cdiv(num_heads + num_kv_heads, _KV_WRITE_HEADS))](
            output,
            qkv,
            addresses,
            layer.rotary,
            layer.head_norms,
            batch.rope_rows,
            batch.slots_of(group),
            layer.norm_epsilon,
            *self.shape.heads,
            **self._layout,
            ROTARY_SIZE=head_size if layer.rotary is None else layer.rotary.shape[1],
            HEADS_TILE=_KV_WRITE_HEADS,
            HALF_TILE=self._head_tile // 2,
            enable_fp_fusion=False,  # so a key rounds into the cache as on the other back ends
            maxnreg=128,
            **self._card.early_launch,
        )

        for tile, sizes, work in by_group[group]:
            assert sizes.partials * num_kv_heads <= _NUM_COUNTERS
            num_rows = sizes.partials * num_kv_heads * tile.rows
            partials = [qkv.new_empty((num_rows, n), dtype=torch.float32) for n in (head_size, 2)]
            attention.paged_attention[num_kv_heads, sizes.programs](
                output,
                *partials,
                self._counters,
                qkv,
                addresses,
                batch.block_tables,
                work.item_starts,
                work.items,
                layer.window,
                layer.scale * math.log2(math.e),
                *self.shape.heads,
                **self._layout,
                HEAD_TILE=self._head_tile,
                ROW_TILE=tile.rows,
                KEY_TILE=tile.keys,
                FIXED_SEGMENTS=self._deterministic,
                ANY_HEIGHT=tile.any_height,
                num_warps=tile.num_warps,
                num_stages=tile.num_stages,
                maxnreg=tile.max_registers,
                # A decode tile is memory-bound, so it does without FMA, and its best key then
                # weighs exactly 1. In deterministic mode a prefill tile must round as a decode tile
                # does.
                enable_fp_fusion=tile.rows > DECODE_ROWS and not self._deterministic,
                **self._card.early_launch,
            )
        return output
