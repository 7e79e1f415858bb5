"""Paged attention with an online softmax, over the work lists that `work_lists.py` describes.

A tile's rows share a sequence and a KV head, so the query heads of a KV head share each `tl.dot`.

Scores are scaled to base 2, which the hardware's exponential has. A row's softmax state is its
largest score (`row_max`), the sum of 2 ** (score - row_max) (`row_sum`), and the sum of the values
under those weights (`acc`). Its output is `acc / row_sum`.

With FIXED_SEGMENTS, a row's bits do not depend on how its context is split. With ANY_HEIGHT, they
do not depend on the tile's height either: key tiles come in order, and every sum is a `tl.dot`,
whose order is the same for any number of warps.
"""

import math

import triton
import triton.language as tl

from octavo_kernels.triton import attention_tiles, work_lists
from octavo_kernels.triton.kernels.addresses import load_cache, scales_of
from octavo_kernels.triton.kernels.ordering import arrives_last, await_previous_kernel

_ITEM_SIZE = tl.constexpr(len(work_lists.ITEM_FIELDS))
_NO_PARTIAL = tl.constexpr(work_lists.NO_PARTIAL)
_NUM_SEGMENTS = tl.constexpr(work_lists.NUM_SEGMENTS)
_FIRST_SEGMENT_LENGTH = tl.constexpr(work_lists.FIRST_SEGMENT_LENGTH)
_DECODE_ROWS = tl.constexpr(attention_tiles.DECODE_ROWS)
_LOG2_E = tl.constexpr(math.log2(math.e))
_INITIAL_MAX = tl.constexpr(-1e30)  # finite, so that a fully masked range gives no NaN


@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["item_starts", "items"])
def paged_attention(
    output: tl.tensor,
    partial_acc: tl.tensor,  # [partials, KV heads, ROW_TILE, head size]
    partial_stats: tl.tensor,  # [partials, KV heads, ROW_TILE, 2]: row_max and row_sum
    counters: tl.tensor,  # [partials, KV heads]
    qkv: tl.tensor,
    sinks: tl.tensor,
    addresses: tl.tensor,
    block_tables: tl.tensor,
    item_starts: tl.tensor,
    items: tl.tensor,
    window: int,
    scale: float,  # positive, and multiplied by log2(e)
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KV_DTYPE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    FIXED_SEGMENTS: tl.constexpr,
    ANY_HEIGHT: tl.constexpr,
) -> None:
    """Runs one program's items for one KV head. A split tile's last program merges its parts."""
    await_previous_kernel()
    kv_head = tl.program_id(0)
    keys, values = load_cache(addresses, KV_DTYPE)
    own_starts = item_starts + tl.program_id(1)
    group_size: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    layout: tl.constexpr = (NUM_KV_HEADS, HEAD_SIZE, BLOCK_SIZE, BLOCK_STRIDE, ANY_HEIGHT)
    heads: tl.constexpr = (NUM_HEADS, NUM_KV_HEADS, HEAD_SIZE, HEAD_TILE, COLUMNS)
    ends = output, qkv, sinks
    column = tl.arange(0, HEAD_TILE)[None, :]
    # Values that the compiler hoisted out of these loops would hold registers, and cause spills.
    for index in tl.range(tl.load(own_starts), tl.load(own_starts + 1), disable_licm=True):
        item = items + index * _ITEM_SIZE
        first_row = tl.load(item)
        first_position = tl.load(item + 2)
        table = block_tables + tl.load(item + 3)
        # Padding rows repeat the last row, and are not stored.
        row = first_row + tl.minimum(tl.arange(0, ROW_TILE), tl.load(item + 1) - 1)
        offsets = _head_start(row, group_size, COLUMNS.width, COLUMNS.query_stride)
        query = tl.load(qkv + offsets[:, None] + column, column < HEAD_SIZE, other=0.0)
        position = first_position + row // group_size - first_row // group_size
        reach = tl.where(window > 0, window, 1 << 30)
        least = tl.maximum(first_position - reach + 1, 0)
        start = tl.maximum(tl.load(item + 4), least // KEY_TILE * KEY_TILE)
        stop = tl.load(item + 5)

        rows = query, position, first_position, reach, scale
        cache = table, keys, values, kv_head
        if FIXED_SEGMENTS:
            row_max, row_sum, acc = _initial_state(ROW_TILE, HEAD_TILE)
            for segment in tl.range(_NUM_SEGMENTS, disable_licm=True):
                low = tl.maximum(start, _FIRST_SEGMENT_LENGTH * segment * segment)
                high = tl.minimum(stop, _FIRST_SEGMENT_LENGTH * (segment + 1) * (segment + 1))
                high = tl.where(segment == _NUM_SEGMENTS - 1, stop, high)
                if low < high:
                    other = _attend(rows, cache, low, high, layout, KEY_TILE)
                    row_max, row_sum, acc = _merge((row_max, row_sum, acc), other)
        else:
            row_max, row_sum, acc = _attend(rows, cache, start, stop, layout, KEY_TILE)

        # A large tile reloads its item, so that the item holds no registers during the main loop.
        first_row = tl.load(item, volatile=ROW_TILE > _DECODE_ROWS)
        num_rows = tl.load(item + 1, volatile=ROW_TILE > _DECODE_ROWS)
        row = first_row + tl.arange(0, ROW_TILE)
        is_row = tl.arange(0, ROW_TILE) < num_rows
        store_mask = is_row[:, None] & (column < HEAD_SIZE)
        partial = tl.load(item + 6)
        if partial == _NO_PARTIAL:
            _store_outputs(ends, (row_max, row_sum, acc), row, store_mask, heads)
        else:
            place = (partial * NUM_KV_HEADS + kv_head) * ROW_TILE + tl.arange(0, ROW_TILE)
            tl.store(partial_acc + place[:, None] * HEAD_SIZE + column, acc, store_mask)
            tl.store(partial_stats + 2 * place, row_max, is_row)
            tl.store(partial_stats + 2 * place + 1, row_sum, is_row)
            first_partial = tl.load(item + 7)
            num_partials = tl.load(item + 8)
            if arrives_last(counters + first_partial * NUM_KV_HEADS + kv_head, num_partials):
                # A decode has few rows and many parts, and a prompt's tile has the reverse. Fixed
                # segments are merged one by one, to match a program that computes all the segments
                # itself.
                most: tl.constexpr = 2 if ROW_TILE > _DECODE_ROWS else min(16, 2048 // HEAD_TILE)
                at_once: tl.constexpr = 1 if FIXED_SEGMENTS else most
                tile = first_row, num_rows, first_partial, num_partials
                _merge_partials(ends, partial_acc, partial_stats, tile, heads, ROW_TILE, at_once)


@triton.jit
def _merge_partials(
    ends: tl.tuple,
    partial_acc: tl.tensor,
    partial_stats: tl.tensor,
    tile: tl.tuple,
    HEADS: tl.constexpr,
    ROW_TILE: tl.constexpr,
    PARTIALS: tl.constexpr,
) -> None:
    """Merges a split tile's softmax states into its outputs, reading PARTIALS at a time."""
    NUM_KV_HEADS: tl.constexpr = HEADS[1]
    HEAD_SIZE: tl.constexpr = HEADS[2]
    HEAD_TILE: tl.constexpr = HEADS[3]
    ROWS: tl.constexpr = max(ROW_TILE // 2 // PARTIALS, 4)  # at a time
    kv_head = tl.program_id(0)
    first_row, num_rows, first_partial, num_partials = tile
    column = tl.arange(0, HEAD_TILE)[None, :]
    for first in range(0, num_rows, ROWS):
        is_row = first + tl.arange(0, ROWS) < num_rows
        row = tl.minimum(first + tl.arange(0, ROWS), num_rows - 1)
        row_max, row_sum, acc = _initial_state(ROWS, HEAD_TILE)
        for start in range(0, num_partials, PARTIALS):
            index = start + tl.arange(0, PARTIALS)[:, None]
            place = ((first_partial + index) * NUM_KV_HEADS + kv_head) * ROW_TILE + row[None, :]
            exists = index < num_partials
            maxima = tl.load(partial_stats + 2 * place, exists, _INITIAL_MAX, cache_modifier=".cg")
            sums = tl.load(partial_stats + 2 * place + 1, exists, 0.0, cache_modifier=".cg")
            offsets = place[:, :, None] * HEAD_SIZE + column[None, :, :]
            mask = exists[:, :, None] & (column < HEAD_SIZE)[None, :, :]
            accs = tl.load(partial_acc + offsets, mask, 0.0, cache_modifier=".cg")
            other_max = tl.max(maxima, axis=0)
            if PARTIALS > 1:
                rescale = tl.exp2(maxima - other_max[None, :])
                sums *= rescale
                accs *= rescale[:, :, None]
            other = other_max, tl.sum(sums, axis=0), tl.sum(accs, axis=0)
            row_max, row_sum, acc = _merge((row_max, row_sum, acc), other)
        store_mask = is_row[:, None] & (column < HEAD_SIZE)
        _store_outputs(ends, (row_max, row_sum, acc), first_row + row, store_mask, HEADS)


@triton.jit
def _store_outputs(
    ends: tl.tuple, state: tl.tuple, row: tl.tensor, mask: tl.tensor, HEADS: tl.constexpr
) -> None:
    """Finishes the rows' softmax, with any sinks and gates."""
    output, qkv, sinks = ends
    row_max, row_sum, acc = state
    group_size: tl.constexpr = HEADS[0] // HEADS[1]
    HEAD_SIZE: tl.constexpr = HEADS[2]
    COLUMNS: tl.constexpr = HEADS[4]
    column = tl.arange(0, HEADS[3])[None, :]
    if sinks is not None:
        sink = tl.load(sinks + tl.program_id(0) * group_size + row % group_size)
        row_sum += tl.exp2(sink * _LOG2_E - row_max)
    results = acc / row_sum[:, None]
    if COLUMNS.query_stride > HEAD_SIZE:
        gates = qkv + _head_start(row, group_size, COLUMNS.width, COLUMNS.query_stride) + HEAD_SIZE
        results *= tl.sigmoid(tl.load(gates[:, None] + column, mask, 0.0).to(tl.float32))
    targets = output + _head_start(row, group_size, HEADS[0] * HEAD_SIZE, HEAD_SIZE)
    tl.store(targets[:, None] + column, results, mask)


@triton.jit
def _head_start(
    row: tl.tensor, GROUP_SIZE: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    """Where a row's head starts, in a tensor with WIDTH for each token and STRIDE for each head."""
    head = tl.program_id(0) * GROUP_SIZE + row % GROUP_SIZE
    return (row // GROUP_SIZE).to(tl.int64) * WIDTH + head * STRIDE


@triton.jit
def _initial_state(ROWS: tl.constexpr, HEAD_TILE: tl.constexpr) -> tl.tuple:
    """The softmax state before any key."""
    row_max = tl.full([ROWS], _INITIAL_MAX, tl.float32)
    return row_max, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, HEAD_TILE], tl.float32)


@triton.jit
def _attend(
    rows: tl.tuple,
    cache: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    LAYOUT: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> tl.tuple:
    """Returns each row's softmax state over the positions from `start` up to `stop`.

    A prefill tile masks only the key tiles on its diagonal and on its window's edge. A decode tile
    is memory-bound, so it masks every key tile, in one loop that never refills its pipeline.
    """
    query, position, first_position, reach, _ = rows
    ANY_HEIGHT: tl.constexpr = LAYOUT[4]
    row_max, row_sum, acc = _initial_state(query.shape[0], query.shape[1])
    if ANY_HEIGHT:
        # Here `row_sum` is the result of a dot, with equal columns. Triton lays the warps of every
        # dot along this tensor's longer side, which for a short tile must be its width.
        width: tl.constexpr = 32 if query.shape[0] == _DECODE_ROWS else KEY_TILE // 4
        row_sum = tl.zeros([query.shape[0], width], tl.float32)
    state = row_max, row_sum, acc
    low = start
    high = start
    if query.shape[0] > _DECODE_ROWS:
        low = tl.maximum(
            start, tl.maximum(tl.max(position) - reach + KEY_TILE, 0) // KEY_TILE * KEY_TILE
        )
        high = tl.maximum(low, tl.minimum(stop, first_position + 1) // KEY_TILE * KEY_TILE)
        # Key tiles must come in order, so a segment with a window's edge is all masked.
        if ANY_HEIGHT:
            high = tl.where(low > start, low, high)
        for first in range(low, high, KEY_TILE):
            key_position = first + tl.arange(0, KEY_TILE)
            state = _update(state, rows, cache, key_position, None, LAYOUT)
    for first in range(start, stop - (high - low), KEY_TILE):
        key_position = tl.where(first < low, first, first + high - low) + tl.arange(0, KEY_TILE)
        # The table may have no blocks behind the window.
        exists = (key_position > first_position - reach) & (key_position < stop)
        state = _update(state, rows, cache, key_position, exists, LAYOUT)
    row_max, row_sum, acc = state
    if ANY_HEIGHT:
        row_sum = tl.max(row_sum, axis=1)
    return row_max, row_sum, acc


@triton.jit
def _update(
    state: tl.tuple,
    rows: tl.tuple,
    cache: tl.tuple,
    key_position: tl.tensor,
    exists: tl.tensor,  # None if every row sees all of these keys
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """Adds one tile of keys to the rows' softmax state."""
    row_max, row_sum, acc = state
    query, position, _, reach, scale = rows
    table, keys, values, kv_head = cache
    NUM_KV_HEADS: tl.constexpr = LAYOUT[0]
    HEAD_SIZE: tl.constexpr = LAYOUT[1]
    BLOCK_SIZE: tl.constexpr = LAYOUT[2]
    BLOCK_STRIDE: tl.constexpr = LAYOUT[3]
    ANY_HEIGHT: tl.constexpr = LAYOUT[4]
    # The loads are masked too: an unwritten slot may hold NaN, and 0 times NaN is NaN.
    is_loaded = tl.full(key_position.shape, True, tl.int1) if exists is None else exists
    block = tl.load(table + key_position // BLOCK_SIZE, is_loaded, other=0).to(tl.int64)
    KEY_TILE: tl.constexpr = key_position.shape[0]
    # Tiles usually start where blocks do, and the compiler can then hoist this out of the loop.
    slot = (tl.arange(0, KEY_TILE) if KEY_TILE % BLOCK_SIZE == 0 else key_position) % BLOCK_SIZE
    head = slot * NUM_KV_HEADS + kv_head  # within its block
    column = tl.arange(0, query.shape[1])[None, :]
    offsets = (block * BLOCK_STRIDE + head * HEAD_SIZE)[:, None] + column
    load_mask = is_loaded[:, None] & (column < HEAD_SIZE)
    key = tl.load(keys + offsets, load_mask, other=0.0).to(query.dtype)
    value = tl.load(values + offsets, load_mask, other=0.0).to(query.dtype)

    scores = tl.dot(query, tl.trans(key), input_precision="ieee")
    if keys.dtype.element_ty.is_int8():
        key_scales = scales_of(keys, BLOCK_SIZE * NUM_KV_HEADS, HEAD_SIZE)
        value_scales = scales_of(values, BLOCK_SIZE * NUM_KV_HEADS, HEAD_SIZE)
        scale_offsets = block * (BLOCK_STRIDE // 4) + head
        scores *= tl.load(key_scales + scale_offsets, is_loaded, other=0.0)[None, :]
        value_scale = tl.load(value_scales + scale_offsets, is_loaded, other=0.0)
        # Scale the values. Scaling the weights could make them underflow in float16.
        value = (value * value_scale[:, None]).to(query.dtype)
    if exists is not None:
        distance = position[:, None] - key_position[None, :]
        scores = tl.where((distance >= 0) & (distance < reach), scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, axis=1) * scale)
    weights = tl.exp2(scores * scale - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    rounded = weights.to(value.dtype)
    acc = tl.dot(rounded, value, acc * rescale[:, None], input_precision="ieee")
    if ANY_HEIGHT:
        ones = tl.full([KEY_TILE, row_sum.shape[1]], 1, value.dtype)
        row_sum = tl.dot(rounded, ones, row_sum * rescale[:, None], input_precision="ieee")
    else:
        row_sum = row_sum * rescale + tl.sum(weights, axis=1)
    return new_max, row_sum, acc


@triton.jit
def _merge(state: tl.tuple, other: tl.tuple) -> tl.tuple:
    """Combines two softmax states, by rescaling both to the larger maximum."""
    row_max, row_sum, acc = state
    other_max, other_sum, other_acc = other
    new_max = tl.maximum(row_max, other_max)
    rescale = tl.exp2(row_max - new_max)
    other_rescale = tl.exp2(other_max - new_max)
    merged = acc * rescale[:, None] + other_acc * other_rescale[:, None]
    return new_max, row_sum * rescale + other_sum * other_rescale, merged
