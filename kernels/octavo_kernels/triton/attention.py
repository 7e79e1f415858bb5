"""Launches attention on a GPU."""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.host_arrays import HostArray
from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.cache import AttentionLayer, Batch, Heads
from octavo_kernels.triton import work_lists
from octavo_kernels.triton.attention_tiles import DECODE_ROWS, Tile, Tiles, head_tile
from octavo_kernels.triton.card import Card
from octavo_kernels.triton.kernels import attention, kv_write
from octavo_kernels.triton.work_lists import Chunks, WorkDivider, WorkList

_KV_WRITE_HEADS = 16  # the most heads, and the most values, for a program of rope_and_write
_KV_WRITE_VALUES = 2048
_NUM_COUNTERS = 1 << 16  # for `arrives_last`: one for each partial result of each KV head


class Launch(NamedTuple):
    """One launch of attention in one KV group."""

    tile: Tile
    sizes: work_lists.Sizes
    work: WorkList[Tensor]


class PagedAttention:
    """The kernels of the layers that have one size of heads.

    Decodes are launched apart from longer chunks, since each kind has its own tile.
    """

    def __init__(
        self,
        backend: Backend,
        card: Card,
        heads: Heads,
        tiles: Tiles,
        block_size: int,
        block_stride: int,
    ) -> None:
        self._card = card
        self._heads = heads
        self._deterministic = backend.is_batch_invariant
        self._counters = torch.zeros(_NUM_COUNTERS, dtype=torch.int32, device=backend.device)
        self._head_tile = head_tile(heads.head_size)
        self._heads_per_kv = heads.num_heads // heads.num_kv_heads
        self._layout = {
            "BLOCK_SIZE": block_size,
            "BLOCK_STRIDE": block_stride,
            "KV_DTYPE": getattr(tl, str(backend.kv_dtype).removeprefix("torch.")),
        }
        self.tiles = tiles

    def split(self, positions: HostArray, query_starts: HostArray) -> tuple[Chunks, Chunks]:
        """A step's chunks for the decode tile, and those for the prefill tile."""
        rows = np.asarray(query_starts, np.int64) * self._heads_per_kv
        first_positions = np.take(positions, query_starts[:-1]).astype(np.int64)
        chunks = Chunks(rows[:-1], np.diff(rows), first_positions, np.arange(len(first_positions)))
        is_long = (chunks.num_rows > self.tiles.decode.rows) & (self.tiles.prefill is not None)
        return chunks.where(~is_long), chunks.where(is_long)

    def dividers(self) -> list[tuple[Tile, WorkDivider]]:
        kinds: list[type[WorkDivider]] = [work_lists.EqualShares, work_lists.LongestFirst]
        if self._deterministic:
            kinds = [work_lists.EqualSharesOfSegments, work_lists.LongestSegmentsFirst]
        return [
            (tile, kind(tile.rows, tile.keys, self._heads_per_kv, self._concurrency(tile)))
            for tile, kind in zip(self.tiles, kinds, strict=True)
            if tile
        ]

    def _concurrency(self, tile: Tile) -> int:
        return max(2, self._card.num_sms * tile.programs_per_sm // self._heads.num_kv_heads)

    def write(
        self,
        output: Tensor,
        qkv: Tensor,
        layer: AttentionLayer,
        addresses: Tensor,
        batch: Batch,
        group: int,
    ) -> None:
        """Prepares the queries in place, and writes any keys and values to the cache."""
        num_heads, num_kv_heads, head_size = self._heads
        heads_tile = min(_KV_WRITE_HEADS, _KV_WRITE_VALUES // self._head_tile)
        kv_write.rope_and_write[len(qkv), triton.cdiv(num_heads + num_kv_heads, heads_tile)](
            output,
            qkv,
            addresses,
            layer.rotary,
            layer.head_norms,
            batch.rope_rows,
            batch.positions,
            batch.slots_of(group),
            layer.norm_epsilon,
            *self._heads,
            layer.columns(self._heads),
            layer.normalizes_values,
            layer.growth,
            layer.growth_period,
            **self._layout,
            ROTARY_SIZE=head_size if layer.rotary is None else layer.rotary.shape[1],
            HEADS_TILE=heads_tile,
            HALF_TILE=self._head_tile // 2,
            enable_fp_fusion=False,  # so a key rounds into the cache as on the other back ends
            maxnreg=128,
            **self._card.early_launch,
        )

    def attend(
        self,
        output: Tensor,
        qkv: Tensor,
        layer: AttentionLayer,
        addresses: Tensor,
        batch: Batch,
        launch: Launch,
    ) -> None:
        _, num_kv_heads, head_size = self._heads
        tile, sizes, work = launch
        assert sizes.partials * num_kv_heads <= _NUM_COUNTERS
        num_rows = sizes.partials * num_kv_heads * tile.rows
        partials = [qkv.new_empty((num_rows, n), dtype=torch.float32) for n in (head_size, 2)]
        attention.paged_attention[num_kv_heads, sizes.programs](
            output,
            *partials,
            self._counters,
            qkv,
            layer.sinks,
            addresses,
            batch.block_tables,
            work.item_starts,
            work.items,
            layer.window,
            layer.scale * math.log2(math.e),
            *self._heads,
            layer.columns(self._heads),
            **self._layout,
            HEAD_TILE=self._head_tile,
            ROW_TILE=tile.rows,
            KEY_TILE=tile.keys,
            FIXED_SEGMENTS=self._deterministic,
            ANY_HEIGHT=tile.any_height,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            maxnreg=tile.max_registers,
            # A decode tile is memory-bound, so it does without FMA, and its best key then weighs
            # exactly 1. In deterministic mode a prefill tile must round as a decode tile does.
            enable_fp_fusion=tile.rows > DECODE_ROWS and not self._deterministic,
            **self._card.early_launch,
        )
