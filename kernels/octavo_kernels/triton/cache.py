"""The KV cache on a GPU: plans attention, and launches it."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from octavo_kernels.interface import Attention, AttentionLayer, AttentionShape, Backend, Batch
from octavo_kernels.reference import TorchCache
from octavo_kernels.triton import work_lists
from octavo_kernels.triton.kernels import attention, kv_write
from octavo_kernels.triton.tiles import DECODE_ROWS, Card, Tile, Tiles, head_tile
from octavo_kernels.triton.work_lists import Chunks, Planner, WorkList

_KV_WRITE_HEADS = 16  # heads for each program of rope_and_write
_MERGED_ROWS = 4  # at a time
_MERGED_PARTIALS = 8
# Up to here a step with no long chunk leaves out the prefill launch. Larger steps always have it,
# which costs them little and halves the number of their graphs.
_MOST_TOKENS_WITHOUT_PREFILL = 128


class _Launch(NamedTuple):
    """One launch of attention in one KV group."""

    tile: Tile
    sizes: work_lists.Sizes
    work: WorkList[Tensor]


class TritonCache(TorchCache):
    """A TorchCache whose writes, copies and attention run as Triton kernels.

    Decodes are launched apart from longer chunks, since each kind has its own tile.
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
        super().__init__(backend, shape, num_blocks, block_size)
        self._deterministic = backend.is_batch_invariant
        self._card = card
        self._heads = (shape.num_heads, shape.num_kv_heads, shape.head_size)
        self._head_tile = head_tile(shape.head_size)
        self._group_size = shape.num_heads // shape.num_kv_heads
        self._layout = {"BLOCK_SIZE": block_size, "BLOCK_STRIDE": self._storage.shape[3]}
        self.tiles = tiles

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        num_blocks, num_layers, _, block_values = self.blocks.shape
        kv_write.copy_blocks[(len(sources), 2 * num_layers)](
            self._storage, sources, targets, num_blocks, block_values, TILE=2048
        )

    def plan(
        self,
        positions: NDArray[np.int32],
        query_starts: NDArray[np.int32],
        table_starts: NDArray[np.int32],
    ) -> NDArray[np.int32]:
        """The work lists end to end: the decodes' for each KV group, and then any of prefill."""
        rows = query_starts.astype(np.int64) * self._group_size
        first_positions = positions[query_starts[:-1]].astype(np.int64)
        chunks = Chunks(rows[:-1], np.diff(rows), first_positions, np.arange(len(first_positions)))
        is_long = (chunks.num_rows > self.tiles.decode.rows) & (self.tiles.prefill is not None)
        has_prefill = is_long.any() or len(positions) > _MOST_TOKENS_WITHOUT_PREFILL
        kinds = [~is_long, is_long] if has_prefill else [~is_long]
        windows = self.shape.group_windows
        parts: list[NDArray[np.int32]] = []
        for (_, planner), is_own in zip(self._planners(), kinds, strict=False):
            own = chunks.where(is_own)
            by_window = {each: planner.plan(own, each, len(positions)) for each in set(windows)}
            for window, starts in zip(windows, table_starts.reshape(len(windows), -1), strict=True):
                parts += work_lists.with_tables(by_window[window], starts)
        return np.concatenate(parts)

    def attention(self, batch: Batch) -> Attention:
        return partial(self._launch, batch, self.launches(batch))

    def launches(self, batch: Batch) -> list[list[_Launch]]:
        """For each KV group, its launches with their parts of the batch's plan."""
        by_group: list[list[_Launch]] = [[] for _ in self.shape.group_windows]
        rest = batch.plan
        for tile, planner in self._planners():
            sizes = planner.sizes(len(batch.positions))
            lengths = sizes.lengths()
            for launches in by_group if len(rest) else []:
                *parts, rest = torch.split(rest, [*lengths, len(rest) - sum(lengths)])
                launches.append(_Launch(tile, sizes, WorkList(*parts)))
        return by_group

    def _planners(self) -> list[tuple[Tile, Planner]]:
        shares = work_lists.EqualSharesOfSegments if self._deterministic else work_lists.EqualShares
        return [
            (tile, kind(tile.rows, tile.keys, self._group_size, self._concurrency(tile)))
            for tile, kind in zip(self.tiles, (shares, work_lists.LongestFirst), strict=True)
            if tile
        ]

    def _concurrency(self, tile: Tile) -> int:
        return max(2, self._card.num_sms * tile.programs_per_sm // self.shape.num_kv_heads)

    def _launch(
        self, batch: Batch, by_group: list[list[_Launch]], layer: AttentionLayer, qkv: Tensor
    ) -> Tensor:
        num_heads, num_kv_heads, head_size = self._heads
        group, index = self.shape.places[layer.index]
        scales = (None, None) if self._scales is None else self._scales[index].unbind()
        stored = *self._slots[index], *scales
        output = qkv.new_empty((len(qkv), num_heads * head_size))
        kv_write.rope_and_write[(len(qkv), triton.cdiv(num_heads + num_kv_heads, _KV_WRITE_HEADS))](
            output,
            qkv,
            *stored,
            layer.rotary,
            layer.head_norms,
            batch.rope_rows,
            batch.slots_of(group),
            layer.norm_epsilon,
            *self._heads,
            **self._layout,
            ROTARY_SIZE=head_size if layer.rotary is None else layer.rotary.shape[1],
            HEADS_TILE=_KV_WRITE_HEADS,
            HALF_TILE=self._head_tile // 2,
            enable_fp_fusion=False,  # so a key rounds into the cache as on the other back ends
            maxnreg=128,
        )

        for tile, sizes, work in by_group[group]:
            # A decode tile waits for memory, so it forgoes FMA. Its best key then weighs exactly 1,
            # and in deterministic mode both kernels round a merge alike.
            fusion = {"enable_fp_fusion": tile.rows > DECODE_ROWS}
            num_rows = sizes.partials * num_kv_heads * tile.rows
            partials = [qkv.new_empty((num_rows, n), dtype=torch.float32) for n in (head_size, 2)]
            attention.paged_attention[num_kv_heads, sizes.programs](
                output,
                *partials,
                qkv,
                *stored,
                batch.block_tables,
                work.item_starts,
                work.items,
                layer.window,
                layer.scale * math.log2(math.e),
                *self._heads,
                **self._layout,
                HEAD_TILE=self._head_tile,
                ROW_TILE=tile.rows,
                KEY_TILE=tile.keys,
                FIXED_SEGMENTS=self._deterministic,
                num_warps=tile.num_warps,
                num_stages=tile.num_stages,
                maxnreg=tile.max_registers,
                **fusion,
            )
            attention.merge_partials[num_kv_heads, sizes.merges, tile.rows // 16](
                output,
                *partials,
                work.merges,
                *self._heads,
                self._head_tile,
                tile.rows,
                _MERGED_ROWS,
                1 if self._deterministic else _MERGED_PARTIALS,
                **fusion,
            )
        return output
