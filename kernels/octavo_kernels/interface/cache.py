"""The paged cache, the batch that addresses it, and attention."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from octavo_common.cache_specs import CacheSpec, FullAttention, SlidingWindow
from octavo_kernels.host_arrays import HostArray

NO_SLOT = -1  # the slot of a padding token. Only a back end that captures graphs gets padding


def window_of(spec: CacheSpec) -> int:
    """The spec's sliding window as the kernels take it, where 0 is full attention."""
    if isinstance(spec, SlidingWindow):
        return spec.window
    assert isinstance(spec, FullAttention), f"attention cannot read {spec}"
    return 0


@dataclass(frozen=True)
class AttentionShape:
    """The sizes of a model's attention, which decide the shape of its KV cache.

    A block holds the layers of one KV group, and a sequence has a block table for each KV group.
    """

    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    kv_groups: tuple[CacheSpec, ...] = (FullAttention(),)
    layer_groups: tuple[int, ...] = ()  # each layer's KV group; empty if all are in the first

    @property
    def heads(self) -> tuple[int, int, int]:
        return self.num_heads, self.num_kv_heads, self.head_size

    @cached_property
    def places(self) -> list[tuple[int, int]]:
        """Each layer's KV group, and the layer's index within a block."""
        groups = self.layer_groups or (0,) * self.num_layers
        return [(group, groups[:layer].count(group)) for layer, group in enumerate(groups)]

    @property
    def layers_per_block(self) -> int:
        return 1 + max(index for _, index in self.places)


@dataclass(frozen=True)
class AttentionLayer:
    """The settings of one layer's attention. Its tensors are float32, on the device."""

    index: int
    scale: float
    rotary: Tensor | None = None  # [rows, rotated dimensions]: RoPE's cosines, then its sines
    window: int = 0  # the tokens that a query attends to, with its own; 0 for all
    head_norms: Tensor | None = None  # [2, head size]: RMS norms of each query and key, before RoPE
    norm_epsilon: float = 0.0


class Batch(NamedTuple):
    """A step's attention metadata. Its tensors are on the device, so kernels need no host data.

    Sequence `s` has the tokens from `query_starts[s]` up to `query_starts[s + 1]`, at consecutive
    positions. In KV group `g`, the `i`th block of its table is
    `block_tables[table_starts[g * sequences + s] + i]`. Blocks behind a window are left out, so a
    start may be negative. Any tokens after the last sequence's are padding.
    """

    positions: Tensor  # int32 [tokens]
    rope_rows: Tensor  # int32 [tokens]: each token's row of the RoPE table
    adapter_slots: Tensor | None  # int32 [tokens]; None if no token has an adapter
    slot_mapping: Tensor  # int64 [KV groups * tokens]: block * block_size + offset
    plan: Tensor | None  # int32: the result of `KVCache.plan`
    block_tables: Tensor  # int32 [blocks]
    query_starts: Tensor  # int32 [sequences + 1]
    table_starts: Tensor  # int32 [KV groups * sequences]

    def slots_of(self, group: int) -> Tensor:
        """One KV group's part of `slot_mapping`."""
        return self.slot_mapping.view(-1, len(self.positions))[group]


class Attention(Protocol):
    """Paged attention over one batch, for any layer."""

    def __call__(self, layer: AttentionLayer, qkv: Tensor, /) -> Tensor:
        """Writes the batch's keys and values to the cache, and attends causally over the cache.

        A row of `qkv` is a token's query heads, key heads and value heads; it may be overwritten.
        A key or value that is not finite in the cache affects only the rows that attend to it.
        """


class KVCache(Protocol):
    """The paged state of all layers. Copies and swaps move whole blocks, whatever they hold."""

    shape: AttentionShape
    block_size: int
    blocks: Tensor  # the whole cache, indexed by block; each back end lays out a block its own way

    def copy_blocks(self, sources: Tensor, targets: Tensor, /) -> None:
        """Copies each source block to its target, in all layers. No target may also be a source."""

    def plan(
        self, positions: HostArray, query_starts: HostArray, table_starts: HostArray, /
    ) -> NDArray[np.int32] | None:
        """Divides a batch's attention among the kernels' programs, if the back end needs that.

        A back end that captures graphs reads the plan in place of the batch's per-sequence arrays.
        The plan's size must then take only a few values for each number of tokens.
        """
        return None

    def attention(self, batch: Batch, /) -> Attention:
        """Prepares a batch once for all layers. The result is valid until the next call."""
