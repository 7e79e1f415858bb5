"""Prepares a product's inputs for the formats that need them in 8 bits, or in another order."""

import triton
import triton.language as tl

from octavo_kernels.triton.kernels.ordering import await_previous_kernel


@triton.jit
def quantize_inputs(
    codes: tl.tensor, scales: tl.tensor, x: tl.tensor, num_inputs: int, TILE: tl.constexpr
) -> None:
    """Quantises one row to int8 or FP8, with one scale."""
    await_previous_kernel()
    row = tl.program_id(0).to(tl.int64)
    is_int8: tl.constexpr = codes.dtype.element_ty.is_int8()
    greatest = tl.zeros([TILE], tl.float32)
    for start in range(0, num_inputs, TILE):
        k = start + tl.arange(0, TILE)
        values = tl.load(x + row * num_inputs + k, k < num_inputs, other=0.0).to(tl.float32)
        greatest = tl.maximum(greatest, tl.abs(values), propagate_nan=tl.PropagateNan.ALL)
    scale = scale_to(127.0 if is_int8 else 448.0, greatest)
    tl.store(scales + row + tl.arange(0, 1), scale)
    for start in range(0, num_inputs, TILE):
        k = start + tl.arange(0, TILE)
        values = tl.load(x + row * num_inputs + k, k < num_inputs, other=0.0).to(tl.float32)
        rounded = round_to_int8(values, scale) if is_int8 else _round_to_float8(values, scale)
        tl.store(codes + row * num_inputs + k, rounded, k < num_inputs)


@triton.jit(do_not_specialize=["places_per_input"])
def reorder_inputs(
    output: tl.tensor,
    x: tl.tensor,
    orders: tl.tensor,  # a `QuantizedWeight.order`, or one for each expert
    ids: tl.tensor,  # each place's expert, or None
    places_per_input: int,
    num_inputs: int,
    num_stored: int,
    TILE: tl.constexpr,
) -> None:
    """Gathers a tile of one place's inputs. Padding gets zeros."""
    await_previous_kernel()
    place = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * TILE + tl.arange(0, TILE)
    if ids is not None:
        orders += tl.load(ids + place) * num_stored
    source = tl.load(orders + k, k < num_stored, other=-1)
    values = tl.load(x + place // places_per_input * num_inputs + source, source >= 0, other=0.0)
    tl.store(output + place * num_stored + k, values, k < num_stored)


@triton.jit
def round_to_int8(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Divides, and rounds to nearest with ties to even, as the other back ends do."""
    return (tl.div_rn(values, scale) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _round_to_float8(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Divides, and rounds to E4M3's precision by an addition.

    A cast would round wrongly in Triton's interpreter.
    """
    values = tl.div_rn(values, scale)
    exponent = tl.maximum(tl.abs(values), 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
    rounder = exponent.to(tl.float32, bitcast=True) * (1.5 * 2**20)
    return values + rounder - rounder


@triton.jit
def scale_to(LIMIT: tl.constexpr, values: tl.tensor) -> tl.tensor:
    """The scale that brings the last axis within the limit. It is NaN if a value is not finite."""
    greatest = tl.maximum(tl.max(tl.abs(values), axis=-1, keep_dims=True), 1e-30)
    return tl.div_rn(greatest, LIMIT) + tl.sum(values * 0.0, axis=-1, keep_dims=True)
