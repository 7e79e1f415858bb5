"""Writes to the KV cache. `TorchCache` describes the cache's layout."""

import triton
import triton.language as tl

from octavo_kernels.triton.kernels.addresses import load_cache, scales_of
from octavo_kernels.triton.kernels.inputs import round_to_int8, scale_to
from octavo_kernels.triton.kernels.ordering import await_previous_kernel


@triton.jit(do_not_specialize_on_alignment=["slot_mapping"])
def rope_and_write(
    output: tl.tensor,  # attention's output
    qkv: tl.tensor,
    addresses: tl.tensor,
    rotary: tl.tensor,
    norm_weights: tl.tensor,
    rope_rows: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    epsilon: float,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    NORMALIZES_VALUES: tl.constexpr,
    GROWTH: tl.constexpr,
    GROWTH_PERIOD: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KV_DTYPE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    HEADS_TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> None:
    """Applies head norms and RoPE to some of a token's query and key heads.

    Queries are updated in place. Each key goes to the cache, together with its value.

    A padding token gets an output of zeros. With garbage, each padding token would choose different
    experts, whose weights the step would then read.
    """
    await_previous_kernel()
    keys, values = load_cache(addresses, KV_DTYPE)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS_TILE + tl.arange(0, HEADS_TILE)[:, None]
    column = tl.arange(0, HALF_TILE)[None, :]
    half: tl.constexpr = (HEAD_SIZE + 1) // 2
    num_rotated: tl.constexpr = NUM_HEADS + NUM_KV_HEADS * (COLUMNS.width > COLUMNS.keys)
    in_low = column < half
    in_high = column < HEAD_SIZE - half

    # RoPE pairs each low column with a high one. Unrotated columns are split evenly between the
    # two.
    pairs: tl.constexpr = (ROTARY_SIZE + 1) // 2
    low_column = column
    high_column = column + half
    if ROTARY_SIZE < HEAD_SIZE:
        low_column = tl.where(column < pairs, column, column + pairs)
        high_column = tl.where(column < pairs, column + pairs, column + half)

    gates_before = tl.minimum(head, NUM_HEADS) * (COLUMNS.query_stride - HEAD_SIZE)
    source = qkv + token * COLUMNS.width + head * HEAD_SIZE + gates_before
    low = tl.load(source + low_column, (head < num_rotated) & in_low, other=0.0).to(tl.float32)
    high = tl.load(source + high_column, (head < num_rotated) & in_high, other=0.0).to(tl.float32)
    # Every load comes before the first store, so that the loads wait for memory together.
    is_key = (head >= NUM_HEADS) & (head < num_rotated)
    value_source = source + (COLUMNS.values - COLUMNS.keys)
    value_low = tl.load(value_source + low_column, is_key & in_low, other=0.0).to(tl.float32)
    value_high = tl.load(value_source + high_column, is_key & in_high, other=0.0).to(tl.float32)
    slot = tl.load(slot_mapping + token)
    if rotary is not None:
        angles = rotary + tl.load(rope_rows + token).to(tl.int64) * ROTARY_SIZE + column
        cos = tl.load(angles, column < pairs, other=1.0)
        sin = tl.load(angles + pairs, column < pairs, other=0.0)
    if norm_weights is not None:
        weight = norm_weights + tl.where(head < NUM_HEADS, 0, HEAD_SIZE)
        low_weight = tl.load(weight + low_column, in_low)
        high_weight = tl.load(weight + high_column, in_high)
        low, high = _normalized(low, high, epsilon, HEAD_SIZE)
        low, high = low * low_weight, high * high_weight
    if NORMALIZES_VALUES:
        value_low, value_high = _normalized(value_low, value_high, epsilon, HEAD_SIZE)
    if GROWTH != 0:
        periods = (tl.load(positions + token) // GROWTH_PERIOD).to(tl.float32)
        factor = tl.where(head < NUM_HEADS, 1 + GROWTH * tl.log(1 + periods), 1.0)
        low, high = low * factor, high * factor
    if rotary is not None:
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(source + low_column, low, (head < NUM_HEADS) & in_low)
    tl.store(source + high_column, high, (head < NUM_HEADS) & in_high)

    if slot < 0:  # padding
        target = output + (token * NUM_HEADS + head) * HEAD_SIZE
        tl.store(target + low_column, 0.0, (head < NUM_HEADS) & in_low)
        tl.store(target + high_column, 0.0, (head < NUM_HEADS) & in_high)
        return
    # A value that is not finite becomes zeros, and its key becomes NaNs. See TorchCache.
    is_finite = _stays_finite(value_low, qkv, values) & _stays_finite(value_high, qkv, values)
    is_finite = tl.min(is_finite.to(tl.int32), axis=1, keep_dims=True) > 0
    block = slot // BLOCK_SIZE
    index = slot % BLOCK_SIZE * NUM_KV_HEADS + head - NUM_HEADS  # within the block
    start = block * BLOCK_STRIDE + index * HEAD_SIZE
    offsets = (start + low_column, start + high_column, block * (BLOCK_STRIDE // 4) + index)
    where = (offsets, is_key, in_low, in_high)
    block_heads: tl.constexpr = BLOCK_SIZE * NUM_KV_HEADS
    key_scales = scales_of(keys, block_heads, HEAD_SIZE)
    value_scales = scales_of(values, block_heads, HEAD_SIZE)
    _store_heads(keys, key_scales, where, low, high, is_finite, float("nan"))
    _store_heads(values, value_scales, where, value_low, value_high, is_finite, 0.0)


@triton.jit
def _normalized(
    low: tl.tensor, high: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr
) -> tl.tuple:
    scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1, keep_dims=True) / SIZE + epsilon)
    return low * scale, high * scale


@triton.jit
def _store_heads(
    cache: tl.tensor,
    scales: tl.tensor,  # only an int8 cache has any
    where: tl.tuple,
    low: tl.tensor,
    high: tl.tensor,
    is_finite: tl.tensor,
    OTHERWISE: tl.constexpr,
) -> None:
    """Stores both halves of some keys or values. A head that is not finite gets OTHERWISE."""
    offsets, is_key, in_low, in_high = where
    low_offsets, high_offsets, scale_offsets = offsets
    low = tl.where(is_finite, low, OTHERWISE)
    high = tl.where(is_finite, high, OTHERWISE)
    if cache.dtype.element_ty.is_int8():
        scale = tl.maximum(
            scale_to(127.0, tl.where(in_low, low, 0.0)),
            scale_to(127.0, tl.where(in_high, high, 0.0)),
            propagate_nan=tl.PropagateNan.ALL,
        )
        tl.store(scales + scale_offsets, scale, is_key)
        low = round_to_int8(low, scale)
        high = round_to_int8(high, scale)
    tl.store(cache + low_offsets, low, is_key & in_low)
    tl.store(cache + high_offsets, high, is_key & in_high)


@triton.jit
def _stays_finite(x: tl.tensor, qkv: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """Whether `x` stays finite when cast to the cache's dtype, and then to the queries' dtype."""
    cached = x if cache.dtype.element_ty.is_int8() else x.to(cache.dtype.element_ty).to(tl.float32)
    return tl.abs(cached.to(qkv.dtype.element_ty).to(tl.float32)) < float("inf")


@triton.jit(do_not_specialize=["num_blocks"])
def copy_blocks(
    cache: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    num_blocks: int,
    PIECE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Copies one block's piece of one plane."""
    pair = tl.program_id(0)
    first_block = tl.program_id(1).to(tl.int64) * num_blocks
    source = cache + (first_block + tl.load(sources + pair)) * PIECE
    target = cache + (first_block + tl.load(targets + pair)) * PIECE
    for start in range(0, PIECE, TILE):
        offsets = start + tl.arange(0, TILE)
        mask = offsets < PIECE
        tl.store(target + offsets, tl.load(source + offsets, mask), mask)
