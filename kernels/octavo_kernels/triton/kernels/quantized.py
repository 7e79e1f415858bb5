"""Matrix products and embedding lookups on quantised weights.

Tiles are fixed and sums are not split, so all of them are batch-invariant.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Fields(NamedTuple):
    """A matrix's tensors, as in `QuantizedRows`, but with its codes in `bit_planes`."""

    low_plane: Any
    high_plane: Any  # this may be None, and so may all after the scales
    scales: Any
    zeros: Any
    mins: Any
    sub_scales: Any
    sub_mins: Any


class Sizes(NamedTuple):
    """A matrix's sizes, which its kernels are compiled for."""

    outputs: int
    inputs: int  # with any padding
    low_width: int  # of each plane, in bits
    high_width: int
    group: int
    sub_group: int


@triton.jit(do_not_specialize=["num_rows"])
def multiply_dequantized(
    output: tl.tensor,
    x: tl.tensor,
    weight: Fields,
    bias: tl.tensor,
    num_rows: int,
    SIZES: tl.constexpr,
    ROW_TILE: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    """Computes one tile of `x @ weight.T + bias`, and dequantises the weights as it reads them."""
    outputs: tl.constexpr = SIZES.outputs
    inputs: tl.constexpr = SIZES.inputs
    row = (tl.program_id(0) * ROW_TILE + tl.arange(0, ROW_TILE)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMN_TILE + tl.arange(0, COLUMN_TILE)).to(tl.int64)
    acc = tl.zeros([ROW_TILE, COLUMN_TILE], tl.float32)
    for start in range(0, inputs, INPUT_TILE):
        k = start + tl.arange(0, INPUT_TILE)[None, :]
        x_tile = tl.load(x + row * inputs + k, (row < num_rows) & (k < inputs), other=0.0)
        tile = dequantize(weight, tl.minimum(column, outputs - 1), start, SIZES, INPUT_TILE)
        acc = tl.dot(x_tile, tl.trans(tile.to(x_tile.dtype)), acc, input_precision="ieee")
    _store_tile(output, acc, bias, row, column[None, :], num_rows, outputs)


@triton.jit
def lookup(
    output: tl.tensor, ids: tl.tensor, weight: Fields, SIZES: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Dequantises a tile of one id's row."""
    row = tl.program_id(0).to(tl.int64)
    start = tl.program_id(1) * TILE
    tile = dequantize(weight, tl.load(ids + row + tl.arange(0, 1)).to(tl.int64), start, SIZES, TILE)
    k = start + tl.arange(0, TILE)[None, :]
    tl.store(output + row * SIZES.inputs + k, tile, k < SIZES.inputs)


@triton.jit
def quantize_inputs(
    codes: tl.tensor, scales: tl.tensor, x: tl.tensor, INPUTS: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Quantises a tile of one row to int8 or FP8, with a scale of its own."""
    row = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(x + row * INPUTS + k, k < INPUTS, other=0.0).to(tl.float32)
    if codes.dtype.element_ty.is_int8():
        scale = scale_to(127.0, values)
        rounded = round_to_int8(values, scale)
    else:
        scale = scale_to(448.0, values)
        rounded = _round_to_float8(tl.div_rn(values, scale))
    tl.store(codes + row * INPUTS + k, rounded, k < INPUTS)
    tl.store(scales + row * tl.cdiv(INPUTS, TILE) + tl.program_id(1) + tl.arange(0, 1), scale)


@triton.jit(do_not_specialize=["num_rows"])
def multiply_8_bit(
    output: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    num_inputs: int,  # as in SIZES; ptxas would wholly unroll a loop of known length, and spill
    bias: tl.tensor,
    num_rows: int,
    SIZES: tl.constexpr,
    ROW_TILE: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    """As `multiply_dequantized`, on the 8-bit tensor cores. A tile of inputs lies in one group."""
    outputs: tl.constexpr = SIZES.outputs
    inputs: tl.constexpr = SIZES.inputs
    group_size: tl.constexpr = SIZES.group
    row = (tl.program_id(0) * ROW_TILE + tl.arange(0, ROW_TILE)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMN_TILE + tl.arange(0, COLUMN_TILE)).to(tl.int64)[None, :]
    own_row = tl.minimum(row, num_rows - 1)
    own_column = tl.minimum(column, outputs - 1)
    acc = tl.zeros([ROW_TILE, COLUMN_TILE], tl.float32)
    for start in range(0, num_inputs, INPUT_TILE):
        k = start + tl.arange(0, INPUT_TILE)
        x_tile = tl.load(x + own_row * inputs + k[None, :], k[None, :] < inputs, other=0.0)
        tile = tl.load(codes + own_column * inputs + k[:, None], k[:, None] < inputs, other=0.0)
        x_scale = tl.load(x_scales + own_row * tl.cdiv(inputs, INPUT_TILE) + start // INPUT_TILE)
        scale = tl.load(scales + own_column * (inputs // group_size) + start // group_size)
        acc += tl.dot(x_tile, tile).to(tl.float32) * x_scale * scale.to(tl.float32)
    _store_tile(output, acc, bias, row, column, num_rows, outputs)


@triton.jit
def round_to_int8(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Divides, and rounds to nearest with ties to even, as the other back ends do."""
    return (tl.div_rn(values, scale) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _round_to_float8(values: tl.tensor) -> tl.tensor:
    """Rounds to E4M3's precision, by an addition. The interpreter's own conversion is wrong."""
    exponent = tl.maximum(tl.abs(values), 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
    rounder = exponent.to(tl.float32, bitcast=True) * (1.5 * 2**20)
    return values + rounder - rounder


@triton.jit
def scale_to(LIMIT: tl.constexpr, values: tl.tensor) -> tl.tensor:
    """The scale that brings the last axis within the limit. It is NaN if a value is not finite."""
    greatest = tl.maximum(tl.max(tl.abs(values), axis=-1, keep_dims=True), 1e-30)
    return tl.div_rn(greatest, LIMIT) + tl.sum(values * 0.0, axis=-1, keep_dims=True)


@triton.jit
def _store_tile(
    output: tl.tensor,
    acc: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    num_rows: tl.tensor,
    OUTPUTS: tl.constexpr,
) -> None:
    if bias is not None:
        acc += tl.load(bias + column, column < OUTPUTS).to(tl.float32)
    tl.store(output + row * OUTPUTS + column, acc, (row < num_rows) & (column < OUTPUTS))


@triton.jit
def dequantize(
    weight: Fields, rows: tl.tensor, start: tl.tensor, SIZES: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Gives float32 [rows, TILE], from input `start` on. Past the last input, it gives zeros."""
    inputs: tl.constexpr = SIZES.inputs
    low_width: tl.constexpr = SIZES.low_width
    high_width: tl.constexpr = SIZES.high_width
    part: tl.constexpr = SIZES.sub_group
    first = start + part * tl.arange(0, TILE // part)[None, :]  # of each sub-group
    group = rows[:, None] * (inputs // SIZES.group) + first // SIZES.group
    sub_group = rows[:, None] * (inputs // part) + first // part

    scale = _field(weight.scales, group, first < inputs, 1.0)
    scale *= _field(weight.sub_scales, sub_group, first < inputs, 1.0)
    if low_width == 8:
        k = start + tl.arange(0, TILE)[None, :]
        stored = tl.load(weight.low_plane + rows[:, None] * inputs + k, k < inputs, other=0)
        codes = stored.to(tl.float32) + 128 if stored.dtype.is_int8() else _from_float8(stored)
        middle: tl.constexpr = 128.0 if stored.dtype.is_int8() else 0.0
    else:
        whole = _plane(weight.low_plane, rows, start, inputs, low_width, TILE)
        if high_width > 0:
            whole |= _plane(weight.high_plane, rows, start, inputs, high_width, TILE) << low_width
        codes = whole.to(tl.float32)
        middle: tl.constexpr = 2.0 ** (low_width + high_width - 1)  # type: ignore[no-redef]
    zero = _field(weight.zeros, group, first < inputs, middle if weight.mins is None else 0.0)
    tile = tl.reshape(codes, [rows.shape[0], TILE // part, part])
    tile = (tile - zero[:, :, None]) * scale[:, :, None]
    if weight.mins is not None:
        low = _field(weight.mins, group, first < inputs, 0.0)
        tile += (low * _field(weight.sub_mins, sub_group, first < inputs, 1.0))[:, :, None]
    return tl.reshape(tile, [rows.shape[0], TILE])


@triton.jit
def _field(field: tl.tensor, index: tl.tensor, mask: tl.tensor, DEFAULT: tl.constexpr) -> tl.tensor:
    if field is None:
        values = tl.full(index.shape, DEFAULT, tl.float32)
    else:
        values = tl.load(field + index, mask, other=0).to(tl.float32)
    return values


@triton.jit
def _plane(
    words: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Unpacks a tile of one of the `bit_planes`."""
    in_word: tl.constexpr = 32 // WIDTH
    word = start // in_word + tl.arange(0, TILE // in_word)[None, :]
    offsets = rows[:, None] * (INPUTS // in_word) + word
    packed = tl.load(words + offsets, word < INPUTS // in_word, other=0)
    index = tl.arange(0, in_word)[None, None, :]
    codes = (packed[:, :, None] >> (index % 4 * 8 + index // 4 * WIDTH)) & (2**WIDTH - 1)
    return tl.reshape(codes, [rows.shape[0], TILE])


@triton.jit
def _from_float8(bits: tl.tensor) -> tl.tensor:
    """Reads E4M3 through float16, since sm_80 has no instruction for it."""
    wide = bits.to(tl.uint16)
    half = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.uint16)
    return half.to(tl.float16, bitcast=True).to(tl.float32) * 256
