"""The Triton kernels. A layer's keys and values are each [slots, KV heads, head size]."""

import triton
import triton.language as tl


@triton.jit
def rotate_and_write(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEADS_TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
    ROTATE: tl.constexpr,
) -> None:
    """For one token: rotates its queries in place, and writes its keys and values to its slot."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, HEADS_TILE)[:, None]  # queries, then keys, then values
    column = tl.arange(0, HALF_TILE)[None, :]
    half: tl.constexpr = (HEAD_SIZE + 1) // 2
    first_value: tl.constexpr = NUM_HEADS + NUM_KV_HEADS
    all_heads: tl.constexpr = first_value + NUM_KV_HEADS
    in_low, in_high = column < half, column < HEAD_SIZE - half

    source = qkv + (token * all_heads + head) * HEAD_SIZE + column
    low = tl.load(source, (head < all_heads) & in_low).to(tl.float32)
    high = tl.load(source + half, (head < all_heads) & in_high).to(tl.float32)
    if ROTATE:
        angles = rotary + tl.load(positions + token).to(tl.int64) * HEAD_SIZE + column
        cos, sin = tl.load(angles, in_low), tl.load(angles + half, in_low)
        turned_low, turned_high = low * cos - high * sin, high * cos + low * sin
        low = tl.where(head < first_value, turned_low, low)
        high = tl.where(head < first_value, turned_high, high)
        tl.store(source, low, (head < NUM_HEADS) & in_low)
        tl.store(source + half, high, (head < NUM_HEADS) & in_high)

    slot = tl.load(slot_mapping + token) * NUM_KV_HEADS * HEAD_SIZE + column
    is_key = (head >= NUM_HEADS) & (head < first_value)
    is_value = (head >= first_value) & (head < all_heads)
    key = keys + slot + (head - NUM_HEADS) * HEAD_SIZE
    value = values + slot + (head - first_value) * HEAD_SIZE
    tl.store(key, low, is_key & in_low)
    tl.store(key + half, high, is_key & in_high)
    tl.store(value, low, is_value & in_low)
    tl.store(value + half, high, is_value & in_high)


@triton.jit
def paged_attention(
    output: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    scale: float,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    """Attends one tile of a sequence's rows over one KV head, with an online softmax.

    A row is one (token, query head), so the query heads of a KV head share each `tl.dot`, in
    prefill and decode alike.
    """
    tile, sequence, kv_head = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    group: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    first_token = tl.load(query_starts + sequence)
    num_rows = (tl.load(query_starts + sequence + 1) - first_token) * group
    if tile * ROW_TILE >= num_rows:
        return

    row = tile * ROW_TILE + tl.arange(0, ROW_TILE)
    is_row = row < num_rows
    row = tl.minimum(row, num_rows - 1)  # spare rows repeat the last, and are not stored
    token = (first_token + row // group).to(tl.int64)
    head = kv_head * group + row % group
    column = tl.arange(0, HEAD_TILE)[None, :]
    in_head = column < HEAD_SIZE
    query_at = (token * (NUM_HEADS + 2 * NUM_KV_HEADS) + head) * HEAD_SIZE
    query = tl.load(qkv + query_at[:, None] + column, in_head, other=0.0)
    position = tl.load(positions + token)
    length = tl.max(position) + 1
    table = block_tables + tl.load(table_starts + sequence)

    peak = tl.full([ROW_TILE], float("-inf"), tl.float32)
    total = tl.zeros([ROW_TILE], tl.float32)
    sums = tl.zeros([ROW_TILE, HEAD_TILE], tl.float32)
    for start in range(0, length, KEY_TILE):
        seen = start + tl.arange(0, KEY_TILE)
        block = tl.load(table + seen // BLOCK_SIZE, seen < length, other=0).to(tl.int64)
        slot = block * BLOCK_SIZE + seen % BLOCK_SIZE
        at = ((slot * NUM_KV_HEADS + kv_head) * HEAD_SIZE)[:, None] + column
        # The loads are masked too: an unwritten slot may hold NaN, and 0 times NaN is NaN.
        written = (seen < length)[:, None] & in_head
        key = tl.load(keys + at, written, other=0.0).to(query.dtype)
        value = tl.load(values + at, written, other=0.0).to(query.dtype)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(seen[None, :] <= position[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * fade + tl.sum(weights, axis=1)
        sums = sums * fade[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        peak = new_peak

    output_at = ((token * NUM_HEADS + head) * HEAD_SIZE)[:, None] + column
    tl.store(output + output_at, sums / total[:, None], is_row[:, None] & in_head)
