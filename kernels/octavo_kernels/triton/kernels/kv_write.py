"""Writes to the KV cache. A layer's keys and values are each [slots, KV heads, head size]."""

import triton
import triton.language as tl


@triton.jit
def rotate_and_write(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotary: tl.tensor,
    norm_weights: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    epsilon: float,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEADS_TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> None:
    """For some heads of a token: norms and rotates, queries in place and keys into the cache."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS_TILE + tl.arange(0, HEADS_TILE)[:, None]
    column = tl.arange(0, HALF_TILE)[None, :]
    half: tl.constexpr = (HEAD_SIZE + 1) // 2
    first_value: tl.constexpr = NUM_HEADS + NUM_KV_HEADS  # queries, then keys, then values
    all_heads: tl.constexpr = first_value + NUM_KV_HEADS
    in_low, in_high = column < half, column < HEAD_SIZE - half

    source = qkv + (token * all_heads + head) * HEAD_SIZE + column
    low = tl.load(source, (head < all_heads) & in_low, other=0.0).to(tl.float32)
    high = tl.load(source + half, (head < all_heads) & in_high, other=0.0).to(tl.float32)
    new_low, new_high = low, high
    if norm_weights is not None:
        mean_square = tl.sum(low * low + high * high, axis=1, keep_dims=True) / HEAD_SIZE
        scale = tl.rsqrt(mean_square + epsilon)
        weight = norm_weights + tl.where(head < NUM_HEADS, 0, HEAD_SIZE) + column
        new_low = low * scale * tl.load(weight, in_low)
        new_high = high * scale * tl.load(weight + half, in_high)
    if rotary is not None:
        angles = rotary + tl.load(positions + token).to(tl.int64) * HEAD_SIZE + column
        cos, sin = tl.load(angles, in_low), tl.load(angles + half, in_low)
        new_low, new_high = new_low * cos - new_high * sin, new_high * cos + new_low * sin
    tl.store(source, new_low, (head < NUM_HEADS) & in_low)
    tl.store(source + half, new_high, (head < NUM_HEADS) & in_high)

    slot = tl.load(slot_mapping + token)
    if slot < 0:  # padding
        return
    is_key = (head >= NUM_HEADS) & (head < first_value)
    is_value = (head >= first_value) & (head < all_heads)
    key = keys + (slot * NUM_KV_HEADS + head - NUM_HEADS) * HEAD_SIZE + column
    value = values + (slot * NUM_KV_HEADS + head - first_value) * HEAD_SIZE + column
    tl.store(key, new_low, is_key & in_low)
    tl.store(key + half, new_high, is_key & in_high)
    tl.store(value, low, is_value & in_low)
    tl.store(value + half, high, is_value & in_high)


@triton.jit(do_not_specialize=["num_blocks"])
def copy_blocks(
    cache: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    num_blocks: int,
    BLOCK_VALUES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Copies one block's keys, or its values, in one layer."""
    pair, first_block = tl.program_id(0), tl.program_id(1).to(tl.int64) * num_blocks
    source = cache + (first_block + tl.load(sources + pair)) * BLOCK_VALUES
    target = cache + (first_block + tl.load(targets + pair)) * BLOCK_VALUES
    for start in range(0, BLOCK_VALUES, TILE):
        at = start + tl.arange(0, TILE)
        tl.store(target + at, tl.load(source + at, at < BLOCK_VALUES), at < BLOCK_VALUES)
