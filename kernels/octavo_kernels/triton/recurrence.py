"""The gated delta rule on a GPU: plans a batch's rows, and launches the kernels."""

from array import array

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from octavo_kernels.interface.block_layout import BlockLayout
from octavo_kernels.interface.cache import Batch
from octavo_kernels.interface.recurrence import DeltaLayer, Save, StateChunk, StateShape
from octavo_kernels.triton.card import Card
from octavo_kernels.triton.kernels import recurrence as kernels
from octavo_kernels.triton.kernels.recurrence import COLUMNS, NO_CHUNK, RECORD_SIZES, Sizes

_MOST_SPARE_ROWS = 512  # for replayed tokens. A step with more has no graph
_CHUNKS_AT_ONCE = 16  # with a program for each tile of each head, these fill any card


def plan(
    shape: StateShape, chunks: "array[int]", saves: "array[int]", num_tokens: int
) -> NDArray[np.int32]:
    """The plan that `kernels/recurrence.py` describes."""
    records = np.reshape(chunks, (-1, len(StateChunk._fields)))
    _, start, end, _, position, *_ = records.T
    first = np.minimum(start, position)
    counts = end - first
    row_offsets = counts.cumsum() - end
    owners = np.repeat(np.arange(len(records)), counts)
    padding = np.arange((end - start).sum(), num_tokens)
    positions = np.concatenate([np.arange(len(owners)) - row_offsets[owners], padding])
    spare = min(num_tokens * shape.max_lag, _MOST_SPARE_ROWS)
    room = max(num_tokens + spare, len(positions), len(saves) // len(Save._fields))

    planned = np.full(1 + room * sum(RECORD_SIZES), NO_CHUNK, np.int32)
    count, rows, own_chunks, own_saves = np.split(planned, _starts(room))
    count[0] = len(records)
    rows[::2][: len(owners)] = owners
    rows[1::2][: len(positions)] = positions
    own_chunks.reshape(room, RECORD_SIZES[1])[: len(records)] = np.column_stack(
        [records, row_offsets]
    )
    own_saves[: len(saves)] = saves
    return planned


def _starts(room: int) -> list[int]:
    return [1 + room * sum(RECORD_SIZES[:index]) for index in range(len(RECORD_SIZES))]


class TritonRecurrence:
    """One batch's recurrence."""

    def __init__(self, card: Card, shape: StateShape, layout: BlockLayout, batch: Batch) -> None:
        assert batch.states is not None
        self._shape = shape
        self._num_rows = len(batch.states) // sum(RECORD_SIZES)
        self._batch = batch.block_tables, batch.states, self._num_rows
        self._sizes = Sizes.of(shape, layout)
        self._options = {"num_warps": 1, **card.early_launch}

    def __call__(self, layer: DeltaLayer, inputs: Tensor, planes: Tensor) -> Tensor:
        """`planes` holds the addresses of the cache's first two planes."""
        shape, options = self._shape, self._options
        common = planes, *self._batch, layer.index, self._sizes
        columns = inputs.shape[1], layer.parts
        by_row = self._num_rows, shape.num_key_heads
        mixed = inputs.new_empty((*by_row, shape.slot_floats), dtype=torch.float32)
        weights = layer.taps, layer.rates, layer.biases
        kernels.convolve[by_row](mixed, inputs, *weights, *common, *columns, **options)
        tiles = triton.cdiv(shape.value_size, COLUMNS)
        by_tile = tiles, shape.num_value_heads, min(len(inputs), _CHUNKS_AT_ONCE)
        kernels.recur[by_tile](mixed, *common, maxnreg=168, **options)
        output = inputs.new_empty((len(inputs), shape.num_value_heads * shape.value_size))
        norm = layer.norm, layer.norm_epsilon
        kernels.finish[by_row](output, mixed, inputs, *norm, *common, *columns, **options)
        return output
