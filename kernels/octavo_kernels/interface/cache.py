"""The paged cache, the batch that addresses it, and attention."""

from array import array
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from octavo_common.cache_specs import CacheSpec, FullAttention, SlidingWindow
from octavo_kernels.host_arrays import HostArray
from octavo_kernels.interface.recurrence import Recurrence, StateShape

NO_SLOT = -1  # the slot of a padding token. Only a back end that captures graphs gets padding


def window_of(spec: CacheSpec) -> int:
    """The spec's sliding window as the kernels take it, where 0 is full attention."""
    if isinstance(spec, SlidingWindow):
        return spec.window
    assert isinstance(spec, FullAttention), f"attention cannot read {spec}"
    return 0


class Heads(NamedTuple):
    """The sizes of one layer's attention."""

    num_heads: int
    num_kv_heads: int
    head_size: int


@dataclass(frozen=True)
class CacheShape:
    """What a model keeps in its cache.

    A block holds the keys and values of one KV group, and a sequence has a block table for each KV
    group. Any recurrent state takes a fixed number of further blocks.
    """

    layers: tuple[Heads, ...] = ()  # of each layer that keeps keys and values
    kv_groups: tuple[CacheSpec, ...] = (FullAttention(),)
    layer_groups: tuple[int, ...] = ()  # each layer's KV group; empty if all are in the first
    state: StateShape | None = None

    def group_of(self, layer: int) -> int:
        return self.layer_groups[layer] if self.layer_groups else 0

    @cached_property
    def readers(self) -> list[tuple[int, Heads]]:
        """The distinct pairs of a KV group and a layer's heads. Each needs a plan of its own."""
        return sorted({(self.group_of(index), heads) for index, heads in enumerate(self.layers)})

    def reader_of(self, layer: int) -> int:
        return self.readers.index((self.group_of(layer), self.layers[layer]))


class Columns(NamedTuple):
    """Where a token's heads are in a row of `qkv`. The queries start at column 0."""

    query_stride: int
    keys: int
    values: int
    width: int


@dataclass(frozen=True)
class AttentionLayer:
    """The settings of one layer's attention. Its tensors are float32, on the device."""

    index: int  # in `CacheShape.layers`. Layers that share their keys and values share an index
    scale: float
    rotary: Tensor | None = None  # [rows, rotated dimensions]: RoPE's cosines, then its sines
    window: int = 0  # the tokens that a query attends to, with its own; 0 for all
    head_norms: Tensor | None = None  # [2, head size]: RMS norms of each query and key, before RoPE
    norm_epsilon: float = 0.0
    normalizes_values: bool = False  # by an RMS norm with no weights
    # What a row of `qkv` has. With "qk" the keys are the values too. With "q" nothing is written.
    projections: Literal["qkv", "qk", "q"] = "qkv"
    is_gated: bool = (
        False  # if set, each query has a gate after it, whose sigmoid scales its output
    )
    sinks: Tensor | None = None  # [heads]: a further score in each softmax, with a value of 0
    # A query is multiplied by 1 + growth * log(1 + position // growth_period).
    growth: float = 0.0
    growth_period: int = 1

    def columns(self, heads: Heads) -> Columns:
        stride = heads.head_size * (1 + self.is_gated)
        keys, size = heads.num_heads * stride, heads.num_kv_heads * heads.head_size
        count = len(self.projections) - 1
        return Columns(stride, keys, keys + size * (count == 2), keys + size * count)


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
    states: Tensor | None  # int32: the result of `KVCache.plan_states`
    block_tables: Tensor  # int32 [blocks], with the tables of any recurrent states
    query_starts: Tensor  # int32 [sequences + 1]
    table_starts: Tensor  # int32 [KV groups * sequences]

    def slots_of(self, group: int) -> Tensor:
        """One KV group's part of `slot_mapping`."""
        return self.slot_mapping.view(-1, len(self.positions))[group]


class Attention(Protocol):
    """Paged attention over one batch, for any layer."""

    def __call__(self, layer: AttentionLayer, qkv: Tensor, /) -> Tensor:
        """Writes the batch's keys and values to the cache, and attends causally over the cache.

        `AttentionLayer.columns` says what a row of `qkv` holds. The row may be overwritten.
        A key or value that is not finite in the cache affects only the rows that attend to it.
        """


class KVCache(Protocol):
    """The paged state of all layers. Copies and swaps move whole blocks, whatever they hold."""

    shape: CacheShape
    block_size: int
    state_blocks: int  # of one recurrent state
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

    def plan_states(
        self, chunks: "array[int]", saves: "array[int]", num_tokens: int, /
    ) -> HostArray:
        """Joins a batch's `StateChunk`s and `Save`s, under the rule for sizes in `plan`."""
        return array("i", (len(chunks),)) + chunks + saves

    def attention(self, batch: Batch, /) -> Attention:
        """Prepares a batch once for all layers. The result is valid until the next call."""

    def recurrence(self, batch: Batch, /) -> Recurrence:
        """As `attention`, for the recurrent layers."""
