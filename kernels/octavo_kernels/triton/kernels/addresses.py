"""Pointers that a kernel reads from memory, so that a CUDA graph stays valid when they change."""

import triton
import triton.language as tl


@triton.jit
def load_pointer(entry: tl.tensor, DTYPE: tl.constexpr, ALIGNMENT: tl.constexpr = 16) -> tl.tensor:
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(DTYPE)), ALIGNMENT)


@triton.jit
def load_cache(addresses: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """One layer's keys, and its values."""
    return load_pointer(addresses, DTYPE), load_pointer(addresses + 1, DTYPE)


@triton.jit
def scales_of(cache: tl.tensor, BLOCK_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr) -> tl.tensor:
    """The first block's scales in an int8 cache. The scales end a layer's part of a block."""
    part_bytes: tl.constexpr = (BLOCK_HEADS * (HEAD_SIZE + 4) + 15) // 16 * 16
    return (cache + (part_bytes - 4 * BLOCK_HEADS)).to(tl.pointer_type(tl.float32))
