"""Reads a tile of a matrix's weights, in any layout that `packing.py` makes.

A weight is `(code - zero) * scale + offset`, computed in the activations' type. In 16 bits, each
instruction then works on two weights, which stay in the registers that the tensor cores read.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octavo_kernels.triton.kernels.ordering import IS_COMPILED, prefetch

SPAN = tl.constexpr(128)  # a row's inputs whose packed codes and scales are stored together


class Fields(NamedTuple):
    """A matrix on the device. A tensor that its format lacks is None."""

    codes: Any  # [rows, inputs] of floats or bytes; or int32 [spans, rows, words] of low bits
    high_bits: Any = None  # int32 [spans, rows, words], for codes of 3, 5 or 6 bits
    # int32 [spans, rows, words]: each group's scale, and then its offset or minus its zero point,
    # if any. They are read as words because the pipeline copies nothing narrower.
    scalings: Any = None
    row_scales: Any = None  # float32 [rows], which multiply the finished sums
    # Two 16-bit floats whose lowest bit is worth 1. It is an argument, because an instruction holds
    # at most one constant. As a constant, it would add an instruction for each pair of codes.
    base_bits: Any = None


class Layout(NamedTuple):
    """The constants that a matrix's kernels are compiled for, besides the types of its fields."""

    low_width: int = 0  # the bits of a code that are in `codes`; 0 unless packed in words
    high_width: int = 0
    groups: int = 0  # quantisation groups in each span
    has_zeros: bool = False
    has_offsets: bool = False
    zero: int = 0  # the zero point as unpacked, unless each group has its own
    is_float4: bool = False


@triton.jit
def unpack(
    fields: Fields,
    row: tl.tensor,
    start: tl.tensor,
    num_rows: tl.tensor,
    num_inputs: tl.tensor,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The rows' weights for DEPTH inputs from `start` on. Past the last input they are zeros.

    DEPTH must be SPAN if the matrix has packed codes or scalings.
    """
    LOW: tl.constexpr = LAYOUT.low_width
    HIGH: tl.constexpr = LAYOUT.high_width
    ZERO: tl.constexpr = LAYOUT.zero
    row = row.to(tl.int64)[:, None]
    place = row, tl.cast(start // SPAN, tl.int64) * num_rows
    if LOW == 0:
        k = tl.arange(0, DEPTH)[None, :]
        stored = tl.load(fields.codes + row * num_inputs + k + start, k < num_inputs - start, 0.0)
        if stored.dtype.is_uint8():  # FP8, which sm_80 cannot convert. This gives value / 256
            wide = stored.to(tl.uint16)
            stored = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.float16, bitcast=True)
        weights = stored.to(DTYPE)
    elif LAYOUT.is_float4:
        weights = _float4(_bit_plane(fields.codes, place, LOW), DTYPE)
    else:
        # A code becomes the low bits of a float, which is cheaper than a conversion.
        pairs = fields.base_bits | _bit_plane(fields.codes, place, LOW)
        if HIGH > 0:
            pairs |= _bit_plane(fields.high_bits, place, HIGH) << LOW
        weights = _halves(pairs, tl.bfloat16 if DTYPE.is_bf16() else tl.float16).to(DTYPE)
    if ZERO != 0:
        weights = _fma(weights, 1.0, -ZERO)
    if LAYOUT.groups > 0:
        weights = _scaled(weights, _scalings(fields, place, LAYOUT, DTYPE), LAYOUT)
    return weights


@triton.jit
def prefetch_span(
    fields: Fields,
    row: tl.tensor,
    start: tl.tensor,
    num_rows: tl.tensor,
    num_inputs: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    """Prefetches the rows' codes for SPAN inputs from `start` on."""
    row = row.to(tl.int64)[:, None]
    if LAYOUT.low_width == 0:
        prefetch(fields.codes + row * num_inputs + start, num_inputs - start, SPAN)
    else:
        words: tl.constexpr = SPAN * LAYOUT.low_width // 32
        row += tl.cast(start // SPAN, tl.int64) * num_rows
        prefetch(fields.codes + row * words, words, words)


@triton.jit
def _float4(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Moves each code's bits into a 16-bit float. The scales make up for its larger bias."""
    if DTYPE.is_bf16():
        weights = _halves(pairs.to(tl.uint32) * 0x1040 & 0x81C081C0, DTYPE)
    else:
        weights = _halves((pairs << 9 | pairs << 12).to(tl.uint32) & 0x8E008E00, tl.float16)
    return weights.to(DTYPE)


@triton.jit
def _scaled(weights: tl.tensor, scalings: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    num_rows: tl.constexpr = weights.shape[0]
    # With one group, sm_100's compiler would pass the weights through shared memory.
    GROUPS: tl.constexpr = max(LAYOUT.groups, 2)
    grouped = tl.reshape(weights, [num_rows, GROUPS, SPAN // GROUPS])
    if LAYOUT.has_zeros or LAYOUT.has_offsets:
        both = tl.reshape(scalings, [num_rows, scalings.shape[1] // 2, 2])
        scales, others = tl.split(tl.broadcast_to(both, [num_rows, GROUPS, 2]))
        if LAYOUT.has_zeros:
            grouped = _fma(_fma(grouped, 1.0, others[:, :, None]), scales[:, :, None], 0.0)
        else:
            grouped = _fma(grouped, scales[:, :, None], others[:, :, None])
    else:
        grouped = _fma(grouped, scalings[:, :, None], 0.0)
    return tl.reshape(grouped, [num_rows, SPAN])


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`a * b + c`, rounded once to the type of `a`.

    Without this assembly, the compiler often swaps each pair of 16-bit values, and swaps it back.
    """
    b, c = tl.cast(b, a.dtype), tl.cast(c, a.dtype)
    if IS_COMPILED and not a.dtype.is_fp32():
        pairs: tl.constexpr = "bf16x2" if a.dtype.is_bf16() else "f16x2"
        code: tl.constexpr = "fma.rn." + pairs + " $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], a.dtype, True, 2)
    else:
        result = (a.to(tl.float32) * b.to(tl.float32) + c.to(tl.float32)).to(a.dtype)
    return result


@triton.jit
def _scalings(
    fields: Fields, place: tl.tuple, LAYOUT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    count: tl.constexpr = LAYOUT.groups * (1 + LAYOUT.has_zeros + LAYOUT.has_offsets)
    words = span_words(fields.scalings, place, count * DTYPE.primitive_bitwidth // 32)
    return words.to(DTYPE, bitcast=True) if DTYPE.is_fp32() else _halves(words, DTYPE)


@triton.jit
def span_words(words: tl.tensor, place: tl.tuple, COUNT: tl.constexpr) -> tl.tensor:
    """[rows, COUNT] of a [spans, rows, COUNT] tensor. Only a scalar changes between spans."""
    row, rows_before = place
    return tl.load(words + (row * COUNT + tl.arange(0, COUNT)[None, :]) + rows_before * COUNT)


@triton.jit
def _bit_plane(words: tl.tensor, place: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    """WIDTH bits of each code of a span, as [rows, SPAN / 2] words with a code in each half."""
    packed = span_words(words, place, SPAN * WIDTH // 32)
    shifts = WIDTH * tl.arange(0, 16 // WIDTH)
    pairs = (packed[:, None, :] >> shifts[None, :, None]) & ((2**WIDTH - 1) * 0x10001)
    return tl.reshape(pairs, [packed.shape[0], SPAN // 2])


@triton.jit
def _halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Views rows of words as rows of 16-bit floats. It compiles to no instruction."""
    both = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    return tl.reshape(both, [words.shape[0], 2 * words.shape[1]])


@triton.jit
def lookup(
    output: tl.tensor,
    ids: tl.tensor,
    fields: Fields,
    num_rows: int,
    num_inputs: int,
    LAYOUT: tl.constexpr,
) -> None:
    """Dequantises one span of one id's row."""
    token = tl.program_id(0).to(tl.int64)
    start = tl.program_id(1) * SPAN
    row = tl.load(ids + token + tl.arange(0, 1))
    dtype: tl.constexpr = output.dtype.element_ty
    weights = unpack(fields, row, start, num_rows, num_inputs, LAYOUT, SPAN, dtype)
    if fields.row_scales is not None:
        weights = weights.to(tl.float32) * tl.load(fields.row_scales + row)[:, None]
    k = start + tl.arange(0, SPAN)[None, :]
    tl.store(output + token * num_inputs + k, weights, k < num_inputs)
