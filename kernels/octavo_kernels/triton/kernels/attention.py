"""Paged attention for prefill and decode alike, with an online softmax.

A row is one (token, query head). A tile's rows share a sequence and a KV head, so the query heads
of a KV head share each `tl.dot`. A tile's context is cut into segments. Either one program handles
them all, or they are split over several programs and `merge_splits` joins the results.

A row's softmax state is its largest score (`row_max`), the sum of exp(score - row_max) (`row_sum`),
and the sum of the values under those weights (`acc`). Its output is `acc / row_sum`.
"""

import triton
import triton.language as tl

# In deterministic mode, segment i starts at position 128 * i * i in every batch, so that prefill
# and decode round alike. Segments grow so that few cover a long context. The last is unbounded.
NUM_FIXED_SEGMENTS = tl.constexpr(32)
_FIRST_SEGMENT_LENGTH = tl.constexpr(128)
_INITIAL_MAX = tl.constexpr(-1e30)  # finite, so that a fully masked segment gives no NaN


@triton.jit(
    do_not_specialize=["num_sequences", "num_splits", "window"],
    do_not_specialize_on_alignment=["table_starts"],
)
def paged_attention(
    output: tl.tensor,
    partial_acc: tl.tensor,  # [tokens, heads, splits, head size]
    partial_stats: tl.tensor,  # [tokens, heads, splits, 2]: row_max and row_sum
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,  # None, unless the cache is int8
    value_scales: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    num_sequences: int,
    num_splits: int,
    window: int,
    scale: float,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    FIXED_SEGMENTS: tl.constexpr,
) -> None:
    """Attends for one tile of rows, one KV head and one split of the context.

    With one split it writes `output`. With more, it writes its softmax state for `merge_splits`.
    """
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    group_size: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    sequence = _find_sequence(tile, query_starts, num_sequences, group_size, ROW_TILE)
    first_token = tl.load(query_starts + sequence)
    num_rows = (tl.load(query_starts + sequence + 1) - first_token) * group_size
    first_row = (tile - (first_token * group_size // ROW_TILE + sequence)) * ROW_TILE
    if first_row >= num_rows:
        return

    row = first_row + tl.arange(0, ROW_TILE)
    is_row = row < num_rows
    row = tl.minimum(row, num_rows - 1)  # padding rows repeat the last, and are not stored
    token = first_token + row // group_size
    head = kv_head * group_size + row % group_size
    column = tl.arange(0, HEAD_TILE)[None, :]
    query_offsets = (token.to(tl.int64) * (NUM_HEADS + 2 * NUM_KV_HEADS) + head) * HEAD_SIZE
    query = tl.load(qkv + query_offsets[:, None] + column, column < HEAD_SIZE, other=0.0)
    position = tl.load(positions + token)
    window_start = tl.where(window > 0, tl.maximum(position - window + 1, 0), 0)
    begin = tl.min(window_start) // KEY_TILE * KEY_TILE
    end = tl.max(position) + 1

    table = block_tables + tl.load(table_starts + sequence)
    inputs = (query, window_start, position, scale, table, keys, values, kv_head)
    if FIXED_SEGMENTS:
        row_max, row_sum, acc = _initial_state(ROW_TILE, HEAD_TILE)
        for segment in range(split, NUM_FIXED_SEGMENTS, num_splits):
            start = tl.maximum(begin, _FIRST_SEGMENT_LENGTH * segment * segment)
            stop = tl.minimum(end, _FIRST_SEGMENT_LENGTH * (segment + 1) * (segment + 1))
            stop = tl.where(segment == NUM_FIXED_SEGMENTS - 1, end, stop)
            if start < stop:
                other_max, other_sum, other_acc = _attend_segment(
                    inputs,
                    key_scales,
                    value_scales,
                    start,
                    stop,
                    NUM_KV_HEADS,
                    HEAD_SIZE,
                    BLOCK_SIZE,
                    BLOCK_STRIDE,
                    KEY_TILE,
                )
                row_max, row_sum, acc = _merge(
                    row_max, row_sum, acc, other_max, other_sum, other_acc
                )
    else:
        length = tl.cdiv(tl.cdiv(end - begin, num_splits), KEY_TILE) * KEY_TILE
        start = begin + split * length
        stop = tl.minimum(end, start + length)
        row_max, row_sum, acc = _attend_segment(
            inputs,
            key_scales,
            value_scales,
            start,
            stop,
            NUM_KV_HEADS,
            HEAD_SIZE,
            BLOCK_SIZE,
            BLOCK_STRIDE,
            KEY_TILE,
        )

    partial_index = (token.to(tl.int64) * NUM_HEADS + head) * num_splits + split
    offsets = partial_index[:, None] * HEAD_SIZE + column
    store_mask = is_row[:, None] & (column < HEAD_SIZE)
    if num_splits == 1:
        tl.store(output + offsets, acc / row_sum[:, None], store_mask)
    else:
        tl.store(partial_acc + offsets, acc, store_mask)
        tl.store(partial_stats + 2 * partial_index, row_max, is_row)
        tl.store(partial_stats + 2 * partial_index + 1, row_sum, is_row)


@triton.jit(do_not_specialize=["num_rows", "num_splits"])
def merge_splits(
    output: tl.tensor,
    partial_acc: tl.tensor,
    partial_stats: tl.tensor,
    num_rows: int,
    num_splits: int,
    HEAD_SIZE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
) -> None:
    """Merges the splits' softmax states into `output`, in the order that a single program would."""
    row = tl.minimum(tl.program_id(0) * ROW_TILE + tl.arange(0, ROW_TILE), num_rows - 1)
    column = tl.arange(0, HEAD_TILE)[None, :]
    row_max, row_sum, acc = _initial_state(ROW_TILE, HEAD_TILE)
    for split in range(num_splits):
        partial_index = row * num_splits + split
        other_max = tl.load(partial_stats + 2 * partial_index)
        other_sum = tl.load(partial_stats + 2 * partial_index + 1)
        other_acc = tl.load(
            partial_acc + partial_index[:, None] * HEAD_SIZE + column, column < HEAD_SIZE
        )
        row_max, row_sum, acc = _merge(row_max, row_sum, acc, other_max, other_sum, other_acc)
    tl.store(output + row[:, None] * HEAD_SIZE + column, acc / row_sum[:, None], column < HEAD_SIZE)


@triton.jit
def _find_sequence(
    tile: tl.tensor,
    query_starts: tl.tensor,
    num_sequences: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    ROW_TILE: tl.constexpr,
) -> tl.tensor:
    """Finds the sequence that a tile belongs to, by binary search.

    Sequence s starts at tile (its first row) // ROW_TILE + s, so it has at most one empty tile.
    """
    low = tile * 0
    high = num_sequences
    while high - low > 1:
        middle = (low + high) // 2
        starts_by_tile = tl.load(query_starts + middle) * GROUP_SIZE // ROW_TILE + middle <= tile
        low = tl.where(starts_by_tile, middle, low)
        high = tl.where(starts_by_tile, high, middle)
    return low


@triton.jit
def _initial_state(ROWS: tl.constexpr, HEAD_TILE: tl.constexpr) -> tl.tuple:
    """The softmax state before any key."""
    row_max = tl.full([ROWS], _INITIAL_MAX, tl.float32)
    return row_max, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, HEAD_TILE], tl.float32)


@triton.jit
def _attend_segment(
    inputs: tl.tuple,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> tl.tuple:
    """Returns each row's softmax state over the positions from `start` up to `stop`."""
    query, window_start, position, scale, table, keys, values, kv_head = inputs
    row_max, row_sum, acc = _initial_state(query.shape[0], query.shape[1])
    column = tl.arange(0, query.shape[1])[None, :]
    least = tl.min(window_start)  # the table may have no blocks before it
    for first in range(start, stop, KEY_TILE):
        key_position = first + tl.arange(0, KEY_TILE)
        in_segment = (key_position >= least) & (key_position < stop)
        block = tl.load(table + key_position // BLOCK_SIZE, in_segment, other=0).to(tl.int64)
        head = key_position % BLOCK_SIZE * NUM_KV_HEADS + kv_head  # within its block
        offsets = (block * BLOCK_STRIDE + head * HEAD_SIZE)[:, None] + column
        # The loads are masked too: an unwritten slot may hold NaN, and 0 times NaN is NaN.
        load_mask = in_segment[:, None] & (column < HEAD_SIZE)
        key = tl.load(keys + offsets, load_mask, other=0.0).to(query.dtype)
        value = tl.load(values + offsets, load_mask, other=0.0).to(query.dtype)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if key_scales is not None:
            scale_offsets = block * (BLOCK_STRIDE // 4) + head
            scores *= tl.load(key_scales + scale_offsets, in_segment, other=0.0)[None, :]
            value_scale = tl.load(value_scales + scale_offsets, in_segment, other=0.0)
            # Not the weights, which would then underflow in float16.
            value = (value * value_scale[:, None]).to(query.dtype)
        in_window = key_position[None, :] >= window_start[:, None]
        is_visible = in_window & (key_position[None, :] <= position[:, None])
        scores = tl.where(is_visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1))
        weights = tl.exp(scores - new_max[:, None])
        rescale = tl.exp(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, axis=1)
        acc = tl.dot(weights.to(value.dtype), value, acc * rescale[:, None], input_precision="ieee")
        row_max = new_max
    return row_max, row_sum, acc


@triton.jit
def _merge(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    other_max: tl.tensor,
    other_sum: tl.tensor,
    other_acc: tl.tensor,
) -> tl.tuple:
    """Combines two softmax states, by rescaling both to the larger maximum."""
    new_max = tl.maximum(row_max, other_max)
    rescale = tl.exp(row_max - new_max)
    other_rescale = tl.exp(other_max - new_max)
    merged = acc * rescale[:, None] + other_acc * other_rescale[:, None]
    return new_max, row_sum * rescale + other_sum * other_rescale, merged
