"""The matrix product: one kernel for unquantised, quantised and expert weights.

The weights are the left operand. Tensor cores read that operand from registers, where the weights
are unpacked. The right operand, the inputs, then needs only 8 rows.

Every tile adds an output's terms in one order: input by input within a segment, and then segment by
segment. So the choice of tile may depend on the batch, and a row keeps its bits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octavo_kernels.triton.kernels.layers import activated
from octavo_kernels.triton.kernels.ordering import (
    arrives_last,
    await_previous_kernel,
    await_tensor_cores,
    starts_early,
)
from octavo_kernels.triton.kernels.unpacking import SPAN, Fields, prefetch_span, span_words, unpack

_BAND = tl.constexpr(8)  # row tiles that sweep the columns together, so L2 keeps both operands
_RUN = tl.constexpr(8)  # a thread holds columns that are this far apart


class Routed(NamedTuple):
    """For a stack of experts' matrices, the places of the batch that each matrix multiplies."""

    experts: Any  # int32: each matrix's expert, padded with -1 to a power of two
    members: Any  # this and the next field are a `RowLists`
    counts: Any


@triton.jit(
    do_not_specialize=["num_rows", "num_row_tiles", "places_per_input", "prefetched", "keeps_sums"]
)
def multiply(
    output: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,  # [rows], if `x` has 8 bits
    fields: Fields,
    bias: tl.tensor,
    routed: Routed,  # None, unless the matrices are experts
    scratch: tl.tensor,  # float32 [segments, rows, all the tiles' columns]
    counters: tl.tensor,
    num_rows: int,  # for experts, the batch's tokens
    num_row_tiles: int,
    places_per_input: int,
    num_outputs: int,  # if GATED, a matrix has this many gate rows, and then as many up rows
    num_stored_rows: int,  # of all the matrices
    num_inputs: int,
    segment_depth: int,
    prefetched: int,  # how many inputs' weights a program prefetches before it waits
    keeps_sums: int,  # if set, the float32 sums go to `scratch`, and there is no output
    LAYOUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    SEGMENTS: tl.constexpr,  # "none"; "in turn", by one program; or "split", with a program each
) -> None:
    """Computes one tile of `activation(x @ weights.T + bias)`."""
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    width: tl.constexpr = COLUMNS // (1 + GATED)
    num_column_tiles = tl.cdiv(num_outputs, width)
    row_tile, column_tile = _place(num_row_tiles, num_column_tiles)
    index = tl.arange(0, COLUMNS)
    column = column_tile * width + index
    if GATED:  # runs of gate and up rows alternate, so that a thread holds both of a pair
        column = column_tile * width + index // (2 * _RUN) * _RUN + index % _RUN
    # Columns past the last repeat other columns. They are not stored, and nor are spare rows.
    stored = column % num_outputs
    if GATED:
        stored += index // _RUN % 2 * num_outputs
    if starts_early() and routed is None:
        begin = tl.program_id(1) * segment_depth
        for start in range(begin, tl.minimum(begin + prefetched, num_inputs), SPAN):
            prefetch_span(fields, stored, start, num_stored_rows, num_inputs, LAYOUT)
    await_previous_kernel()
    if routed is None:
        row = row_tile * ROWS + tl.arange(0, ROWS)
        is_row = row < num_rows
        source = row
        weight_row = stored
    else:
        matrix, first, count = _expert_tile(routed, row_tile, EXPERTS, ROWS)
        if count == 0:
            return
        is_row = tl.arange(0, ROWS) < count
        members = routed.members + tl.load(routed.experts + matrix).to(tl.int64) * num_rows
        row = tl.load(members + first + tl.minimum(tl.arange(0, ROWS), count - 1))
        source = row // places_per_input
        weight_row = matrix * num_outputs * (1 + GATED) + stored

    # Spare rows are masked. If they repeated one row, their loads would queue for one memory line.
    is_read = is_row
    if ROWS > 128 and routed is None and fields.codes.dtype == x.dtype:
        source %= num_rows  # no registers for a mask, but there are many different rows to repeat
        is_read = tl.full([ROWS], True, tl.int1)
    x_rows = x + source.to(tl.int64)[:, None] * num_inputs, is_read[:, None]
    sizes = num_stored_rows, num_inputs
    parts = scratch + (row.to(tl.int64)[None, :] * num_column_tiles + column_tile) * COLUMNS
    parts += index[:, None]
    is_sum = is_row[None, :]
    if SEGMENTS == "none":
        sums = _sum(x_rows, fields, weight_row, sizes, 0, num_inputs, LAYOUT, TILE)
    elif SEGMENTS == "in turn":
        sums = tl.zeros([COLUMNS, ROWS], tl.float32)
        for start in range(0, num_inputs, segment_depth):
            sums += _sum(x_rows, fields, weight_row, sizes, start, segment_depth, LAYOUT, TILE)
    else:
        start = tl.program_id(1) * segment_depth
        own = _sum(x_rows, fields, weight_row, sizes, start, segment_depth, LAYOUT, TILE)
        part_size = num_rows * num_column_tiles * COLUMNS
        tl.store(parts + tl.program_id(1) * part_size, own, is_sum)
        if not arrives_last(counters + tl.program_id(0), tl.num_programs(1)):
            return
        sums = tl.zeros([COLUMNS, ROWS], tl.float32)
        for segment in range(tl.num_programs(1)):
            sums += tl.load(parts + segment * part_size, is_sum, 0.0, cache_modifier=".cg")
    if keeps_sums:
        tl.debug_barrier()
        tl.store(parts, sums, is_sum)
        return

    if fields.row_scales is not None:
        sums *= tl.load(fields.row_scales + weight_row)[:, None]
    if x_scales is not None:
        sums *= tl.load(x_scales + source, is_read, 0.0)[None, :]
    if bias is not None:
        sums += tl.load(bias + weight_row).to(tl.float32)[:, None]
    # Round first, to match a batch with adapters, where the activation is a separate kernel.
    results = sums.to(output.dtype.element_ty)
    if GATED:
        runs = tl.reshape(results, [width // _RUN, 2, _RUN, ROWS])
        gate, up = tl.split(tl.permute(runs, [0, 2, 3, 1]))
        results = tl.reshape(activated(gate, up, ACTIVATION), [width, ROWS])
    elif ACTIVATION != "none":
        results = activated(results, None, ACTIVATION)
    own_column = column_tile * width + tl.arange(0, width)[:, None]
    targets = output + row.to(tl.int64)[None, :] * num_outputs + own_column
    tl.store(targets, results, (own_column < num_outputs) & is_row[None, :])


@triton.jit
def _sum(
    x_rows: tl.tuple,  # where each row starts, and whether to read the row
    fields: Fields,
    weight_row: tl.tensor,
    sizes: tl.tuple,
    first: tl.tensor,
    depth: tl.tensor,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Float32 [columns, rows]: the sums over `depth` inputs from `first` on."""
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    DEPTH: tl.constexpr = TILE.depth
    STAGES: tl.constexpr = TILE.num_stages
    num_stored_rows, num_inputs = sizes
    x, is_read = x_rows
    dtype: tl.constexpr = x.dtype.element_ty
    # 8-bit weights and 8-bit inputs are multiplied unscaled, and a span's scales multiply its sums.
    scales_sums: tl.constexpr = fields.scalings is not None and LAYOUT.groups == 0
    sum_type: tl.constexpr = tl.int32 if dtype.is_int8() and not scales_sums else tl.float32
    is_unpacked: tl.constexpr = fields.codes.dtype.element_ty != dtype
    sums = tl.zeros([COLUMNS, ROWS], sum_type)
    k = tl.arange(0, DEPTH)[None, :]
    stop = tl.minimum(first + depth, num_inputs)
    tl.assume(first < stop)  # ptxas would serialise the products of a loop that might not run
    for start in tl.range(first, stop, DEPTH, num_stages=STAGES):
        inputs = tl.trans(tl.load(x + k + start, is_read & (k < num_inputs - start), 0.0))
        weights = unpack(
            fields, weight_row, start, num_stored_rows, num_inputs, LAYOUT, DEPTH, dtype
        )
        if scales_sums:
            place = weight_row[:, None], tl.cast(start // SPAN, tl.int64) * num_stored_rows
            scales = span_words(fields.scalings, place, 1).to(tl.float32, bitcast=True)
            sums = tl.fma(tl.dot(weights, inputs).to(tl.float32), scales, sums)
        else:
            sums = tl.dot(weights, inputs, sums, input_precision="ieee", out_dtype=sum_type)
        if is_unpacked and TILE.num_warps >= 4:  # four warps share one tensor core instruction
            await_tensor_cores()
    return sums.to(tl.float32)


@triton.jit
def _place(num_row_tiles: tl.tensor, num_column_tiles: tl.tensor) -> tl.tuple:
    """This program's tile of rows, and of columns."""
    first = tl.program_id(0) // (_BAND * num_column_tiles) * _BAND
    within = tl.program_id(0) % (_BAND * num_column_tiles)
    height = tl.minimum(num_row_tiles - first, _BAND)
    return first + within % height, within // height


@triton.jit
def _expert_tile(
    routed: Routed, row_tile: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """The tile's matrix, its first member, and how many members remain: 0 for a spare tile.

    Each expert's members fill whole tiles, and the experts' tiles lie end to end.
    """
    experts = tl.load(routed.experts + tl.arange(0, EXPERTS))
    counts = tl.load(routed.counts + experts, experts >= 0, 0)
    tiles = tl.cdiv(counts, ROWS)
    first = (row_tile - tl.cumsum(tiles, 0) + tiles) * ROWS
    is_own = (first >= 0) & (first < counts)
    matrix = tl.sum(tl.where(is_own, tl.arange(0, EXPERTS), 0))
    return matrix, tl.sum(tl.where(is_own, first, 0)), tl.sum(tl.where(is_own, counts - first, 0))
