"""Paged attention for prefill and decode alike, with an online softmax.

A row is one (token, query head). A tile's rows share a sequence and a KV head, so the query heads
of a KV head share each `tl.dot`. A tile's context is cut into segments. One program may walk them
all, or each may have its own program, and then `merge_splits` joins the results.
"""

import triton
import triton.language as tl

# Fixed segment i starts at position 128 * i * i, whatever the batch, so that prefill and decode
# round alike. They grow, so that this many reach any length; the last has no end.
NUM_FIXED_SEGMENTS = tl.constexpr(32)
_FIRST_SEGMENT = tl.constexpr(128)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a segment with nothing to see gives no NaN


@triton.jit(do_not_specialize=["num_sequences", "num_splits", "window"])
def paged_attention(
    output: tl.tensor,
    partial_sums: tl.tensor,  # [tokens, heads, splits, head size]
    partial_stats: tl.tensor,  # [tokens, heads, splits, peak and total]
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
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
    HEAD_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    FIXED_SEGMENTS: tl.constexpr,
) -> None:
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    group: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    sequence = _sequence_of(tile, query_starts, num_sequences, group, ROW_TILE)
    first_token = tl.load(query_starts + sequence)
    num_rows = (tl.load(query_starts + sequence + 1) - first_token) * group
    first_row = (tile - (first_token * group // ROW_TILE + sequence)) * ROW_TILE
    if first_row >= num_rows:
        return

    row = first_row + tl.arange(0, ROW_TILE)
    is_row = row < num_rows
    row = tl.minimum(row, num_rows - 1)  # spare rows repeat the last, and are not stored
    token, head = first_token + row // group, kv_head * group + row % group
    column = tl.arange(0, HEAD_TILE)[None, :]
    query_at = (token.to(tl.int64) * (NUM_HEADS + 2 * NUM_KV_HEADS) + head) * HEAD_SIZE
    query = tl.load(qkv + query_at[:, None] + column, column < HEAD_SIZE, other=0.0)
    position = tl.load(positions + token)
    earliest = tl.where(window > 0, tl.maximum(position - window + 1, 0), 0)
    begin, end = tl.min(earliest) // KEY_TILE * KEY_TILE, tl.max(position) + 1

    table = block_tables + tl.load(table_starts + sequence)
    view = (query, earliest, position, scale, table, keys, values, kv_head)
    if FIXED_SEGMENTS:
        peak, total, sums = _nothing_seen(ROW_TILE, HEAD_TILE)
        for segment in range(split, NUM_FIXED_SEGMENTS, num_splits):
            start = tl.maximum(begin, _FIRST_SEGMENT * segment * segment)
            stop = tl.minimum(end, _FIRST_SEGMENT * (segment + 1) * (segment + 1))
            stop = tl.where(segment == NUM_FIXED_SEGMENTS - 1, end, stop)
            if start < stop:
                its_peak, its_total, its_sums = _attend(
                    view, start, stop, NUM_KV_HEADS, HEAD_SIZE, BLOCK_SIZE, KEY_TILE
                )
                peak, total, sums = _merge(peak, total, sums, its_peak, its_total, its_sums)
    else:
        length = tl.cdiv(tl.cdiv(end - begin, num_splits), KEY_TILE) * KEY_TILE
        start = begin + split * length
        stop = tl.minimum(end, start + length)
        peak, total, sums = _attend(
            view, start, stop, NUM_KV_HEADS, HEAD_SIZE, BLOCK_SIZE, KEY_TILE
        )

    place = (token.to(tl.int64) * NUM_HEADS + head) * num_splits + split
    at, stored = place[:, None] * HEAD_SIZE + column, is_row[:, None] & (column < HEAD_SIZE)
    if num_splits == 1:
        tl.store(output + at, sums / total[:, None], stored)
    else:
        tl.store(partial_sums + at, sums, stored)
        tl.store(partial_stats + 2 * place, peak, is_row)
        tl.store(partial_stats + 2 * place + 1, total, is_row)


@triton.jit(do_not_specialize=["num_rows", "num_splits"])
def merge_splits(
    output: tl.tensor,
    partial_sums: tl.tensor,
    partial_stats: tl.tensor,
    num_rows: int,
    num_splits: int,
    HEAD_SIZE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
) -> None:
    """In order, exactly as one program that walks all the segments does."""
    row = tl.minimum(tl.program_id(0) * ROW_TILE + tl.arange(0, ROW_TILE), num_rows - 1)
    column = tl.arange(0, HEAD_TILE)[None, :]
    peak, total, sums = _nothing_seen(ROW_TILE, HEAD_TILE)
    for split in range(num_splits):
        place = row * num_splits + split
        its_peak = tl.load(partial_stats + 2 * place)
        its_total = tl.load(partial_stats + 2 * place + 1)
        its_sums = tl.load(partial_sums + place[:, None] * HEAD_SIZE + column, column < HEAD_SIZE)
        peak, total, sums = _merge(peak, total, sums, its_peak, its_total, its_sums)
    tl.store(output + row[:, None] * HEAD_SIZE + column, sums / total[:, None], column < HEAD_SIZE)


@triton.jit
def _sequence_of(
    tile: tl.tensor,
    query_starts: tl.tensor,
    num_sequences: tl.tensor,
    GROUP: tl.constexpr,
    ROW_TILE: tl.constexpr,
) -> tl.tensor:
    """Sequence s has the tiles from (its first row) // ROW_TILE + s on, with one spare at most."""
    low, high = tile * 0, num_sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(query_starts + middle) * GROUP // ROW_TILE + middle <= tile
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    return low


@triton.jit
def _nothing_seen(ROWS: tl.constexpr, HEAD_TILE: tl.constexpr) -> tl.tuple:
    peak = tl.full([ROWS], _NO_PEAK, tl.float32)
    return peak, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, HEAD_TILE], tl.float32)


@triton.jit
def _attend(
    view: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> tl.tuple:
    """Each row's best score, the sum of its weights, and its weighted values, over one segment."""
    query, earliest, position, scale, table, keys, values, kv_head = view
    peak, total, sums = _nothing_seen(query.shape[0], query.shape[1])
    column = tl.arange(0, query.shape[1])[None, :]
    for first in range(start, stop, KEY_TILE):
        seen = first + tl.arange(0, KEY_TILE)
        block = tl.load(table + seen // BLOCK_SIZE, seen < stop, other=0).to(tl.int64)
        slot = block * BLOCK_SIZE + seen % BLOCK_SIZE
        at = ((slot * NUM_KV_HEADS + kv_head) * HEAD_SIZE)[:, None] + column
        # The loads are masked too: an unwritten slot may hold NaN, and 0 times NaN is NaN.
        written = (seen < stop)[:, None] & (column < HEAD_SIZE)
        key = tl.load(keys + at, written, other=0.0).to(query.dtype)
        value = tl.load(values + at, written, other=0.0).to(query.dtype)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        is_visible = (seen[None, :] >= earliest[:, None]) & (seen[None, :] <= position[:, None])
        scores = tl.where(is_visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * fade + tl.sum(weights, axis=1)
        sums = tl.dot(weights.to(value.dtype), value, sums * fade[:, None], input_precision="ieee")
        peak = new_peak
    return peak, total, sums


@triton.jit
def _merge(
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    its_peak: tl.tensor,
    its_total: tl.tensor,
    its_sums: tl.tensor,
) -> tl.tuple:
    new_peak = tl.maximum(peak, its_peak)
    fade, its_fade = tl.exp(peak - new_peak), tl.exp(its_peak - new_peak)
    merged = sums * fade[:, None] + its_sums * its_fade[:, None]
    return new_peak, total * fade + its_total * its_fade, merged
