"""LoRA's two thin products, on tiles of rows that have one adapter.

The kernels find an adapter's weights through a table of addresses, which each replay of a CUDA
graph reads again. Tiles are fixed and sums are not split, so both kernels are batch-invariant.
"""

import triton
import triton.language as tl

from octavo_kernels.triton.kernels.addresses import load_pointer
from octavo_kernels.triton.kernels.ordering import await_previous_kernel

ROW_TILE = tl.constexpr(16)
RANK_TILE = tl.constexpr(16)  # a rank is padded with zeros to a multiple of this
# An entry of the table is a section's rank, the addresses of its A and its B, its first output, its
# number of outputs, and the bits of its scale.
ENTRY_SIZE = tl.constexpr(6)


@triton.jit(do_not_specialize=["capacity"])
def lora_shrink(
    low_rank: tl.tensor,  # [rows, sections, MAX_RANK]
    x: tl.tensor,
    table: tl.tensor,  # int64 [slots, sections, ENTRY_SIZE]
    members: tl.tensor,
    counts: tl.tensor,
    capacity: int,
    INPUTS: tl.constexpr,
    SECTIONS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Computes `x @ A.T` for one tile of rows, one slot and one section."""
    await_previous_kernel()
    slot = tl.program_id(1)
    section = tl.program_id(2)
    entry = table + (slot * SECTIONS + section) * ENTRY_SIZE
    rank = tl.load(entry).to(tl.int32)
    count = tl.load(counts + slot)
    if (rank == 0) | (tl.program_id(0) * ROW_TILE >= count):
        return
    row, is_row = _rows(members + slot * capacity, count)
    a = load_pointer(entry + 1, x.dtype.element_ty)
    for first in range(0, rank, RANK_TILE):
        r = first + tl.arange(0, RANK_TILE)
        acc = tl.zeros([ROW_TILE, RANK_TILE], tl.float32)
        for start in range(0, INPUTS, TILE):
            k = start + tl.arange(0, TILE)[None, :]
            x_tile = tl.load(x + row * INPUTS + k, k < INPUTS, other=0.0)
            a_tile = tl.load(a + r[:, None] * INPUTS + k, k < INPUTS, other=0.0)
            acc = tl.dot(x_tile, tl.trans(a_tile), acc, input_precision="ieee")
        tl.store(low_rank + (row * SECTIONS + section) * MAX_RANK + r[None, :], acc, is_row)


@triton.jit(do_not_specialize=["capacity"])
def lora_expand(
    output: tl.tensor,
    low_rank: tl.tensor,
    table: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    capacity: int,
    OUTPUTS: tl.constexpr,
    SECTIONS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Adds `scale * low_rank @ B.T` to a tile of one section's outputs, for one slot."""
    await_previous_kernel()
    slot = tl.program_id(1)
    section = tl.program_id(2) % SECTIONS
    first_column = tl.program_id(2) // SECTIONS * TILE
    entry = table + (slot * SECTIONS + section) * ENTRY_SIZE
    rank = tl.load(entry).to(tl.int32)
    size = tl.load(entry + 4).to(tl.int32)
    count = tl.load(counts + slot)
    if (rank == 0) | (first_column >= size) | (tl.program_id(0) * ROW_TILE >= count):
        return
    row, is_row = _rows(members + slot * capacity, count)
    b = load_pointer(entry + 2, low_rank.dtype.element_ty)
    column = first_column + tl.arange(0, TILE)
    acc = tl.zeros([ROW_TILE, TILE], tl.float32)
    for first in range(0, rank, RANK_TILE):
        r = first + tl.arange(0, RANK_TILE)[None, :]
        inputs = tl.load(low_rank + (row * SECTIONS + section) * MAX_RANK + r)
        b_tile = tl.load(b + tl.minimum(column, size - 1)[:, None] * rank + r)
        acc = tl.dot(inputs, tl.trans(b_tile), acc, input_precision="ieee")
    scale = tl.load(entry + 5).to(tl.int32).to(tl.float32, bitcast=True)
    target = output + row * OUTPUTS + tl.load(entry + 3) + column[None, :]
    is_output = is_row & (column < size)[None, :]
    tl.store(target, tl.load(target, is_output).to(tl.float32) + acc * scale, is_output)


@triton.jit
def _rows(members: tl.tensor, count: tl.tensor) -> tl.tuple:
    """This program's rows, as a column, and which of them are not padding."""
    member = tl.program_id(0) * ROW_TILE + tl.arange(0, ROW_TILE)[:, None]
    return tl.load(members + tl.minimum(member, count - 1)).to(tl.int64), member < count
