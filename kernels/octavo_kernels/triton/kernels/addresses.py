"""Pointers that a kernel reads from memory, so that a CUDA graph stays valid when they change."""

import triton
import triton.language as tl


@triton.jit
def load_pointer(entry: tl.tensor, DTYPE: tl.constexpr, ALIGNMENT: tl.constexpr = 16) -> tl.tensor:
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(DTYPE)), ALIGNMENT)


@triton.jit
def load_cache(addresses: tl.tensor, DTYPE: tl.constexpr, BLOCK_STRIDE: tl.constexpr) -> tl.tuple:
    """One layer's keys, and its values."""
    block_bytes: tl.constexpr = BLOCK_STRIDE * DTYPE.primitive_bitwidth // 8
    alignment: tl.constexpr = min(block_bytes & -block_bytes, 16)
    return load_pointer(addresses, DTYPE, alignment), load_pointer(addresses + 1, DTYPE, alignment)


@triton.jit
def scales_of(cache: tl.tensor, BLOCK_HEADS: tl.constexpr, BLOCK_STRIDE: tl.constexpr) -> tl.tensor:
    """The first block's scales in an int8 cache. A block's scales lie at its end."""
    return (cache + (BLOCK_STRIDE - 4 * BLOCK_HEADS)).to(tl.pointer_type(tl.float32))
