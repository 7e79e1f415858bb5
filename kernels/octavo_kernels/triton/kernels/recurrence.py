"""The gated delta rule, as `interface/recurrence.py` defines it, in three kernels.

Only `recur` is serial in the tokens, so `convolve` and `finish` do everything else. The kernels
work on rows: each chunk's replayed tokens, and then its own. `mixed` has a ring's slot for each row
and key head, with the convolved inputs, the betas and the decays. `recur` replaces the values with
its outputs.

A plan is the number of chunks, and then three lists, each with room for `num_rows` records:

- Each row's chunk and position. A padding token has NO_CHUNK and its index in the batch, and a
  spare row has NO_CHUNK twice.
- Each `StateChunk`, and then what to add to one of its positions to get the row.
- Each `Save`.

A matrix is stored as tiles of COLUMNS columns, each of which one warp keeps in registers. A tile is
[runs of keys, columns, a run], which gives four threads a column, and each thread adjacent keys.
"""

import math
from itertools import accumulate
from typing import NamedTuple

import triton
import triton.language as tl

from octavo_kernels.interface import recurrence
from octavo_kernels.interface.block_layout import BlockLayout
from octavo_kernels.triton.kernels.addresses import load_pointer
from octavo_kernels.triton.kernels.ordering import await_previous_kernel

COLUMNS = 8
NO_CHUNK = -1
RECORD_SIZES = 2, len(recurrence.StateChunk._fields) + 1, len(recurrence.Save._fields)

_COLUMNS = tl.constexpr(COLUMNS)
_NO_CHUNK = tl.constexpr(NO_CHUNK)
_CHUNK_SIZE = tl.constexpr(RECORD_SIZES[1])
_NO_STATE = tl.constexpr(recurrence.NO_STATE)
_LENGTH_EPSILON = tl.constexpr(recurrence.LENGTH_EPSILON)
_UNSPECIALIZED = ["num_rows", "layer"]


class Sizes(NamedTuple):
    """The sizes of a `StateShape`, and of the cache's `BlockLayout`."""

    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    num_taps: int
    heads_per_key: int
    num_slots: int
    slot_floats: int
    matrix_floats: int
    layer_floats: int
    num_planes: int
    piece_floats: int
    sizes: tuple[int, ...]  # of each part of a slot
    tiles: tuple[int, ...]  # those sizes, rounded up to powers of two
    starts: tuple[int, ...]  # of each part
    value_tile: int
    run: int  # the adjacent keys of one column of a matrix

    @classmethod
    def of(cls, shape: recurrence.StateShape, layout: BlockLayout) -> "Sizes":
        return cls(
            **{name: getattr(shape, name) for name in cls._fields if hasattr(shape, name)},
            num_planes=layout.num_planes,
            piece_floats=layout.piece_bytes // 4,
            sizes=shape.part_sizes,
            tiles=tuple(map(triton.next_power_of_2, shape.part_sizes)),
            starts=tuple(accumulate(shape.part_sizes, initial=0)),
            value_tile=triton.next_power_of_2(shape.value_size),
            run=math.gcd(shape.key_size, 16),
        )


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def convolve(
    mixed: tl.tensor,
    inputs: tl.tensor,
    taps: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    planes: tl.tensor,
    tables: tl.tensor,
    plan: tl.tensor,
    num_rows: int,
    layer: int,
    S: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Fills one slot of `mixed`, and the ring of any snapshot that is taken at this row."""
    await_previous_kernel()
    owner, position = _row(plan)
    if owner == _NO_CHUNK:
        return
    first_token, start, end, table, _, first_save, end_save, _ = _chunk(plan, num_rows, owner)
    cache = planes, tables, layer
    chunk = inputs + (first_token - start).to(tl.int64) * WIDTH, start, cache, table
    head = tl.program_id(1)
    slot = _slot(mixed, tl.program_id(0), head, S)
    channels: tl.constexpr = S.starts[3]
    num_taps: tl.constexpr = S.num_taps
    for part in tl.static_range(3):
        column = tl.arange(0, S.tiles[part])
        mask = column < S.sizes[part]
        x = tl.zeros(column.shape, tl.float32)
        for tap in tl.static_range(num_taps):
            own = taps + (head * S.num_taps + tap) * channels + S.starts[part] + column
            earlier = position + tap + 1 - S.num_taps
            x += tl.load(own, mask, 0.0) * _input(chunk, earlier, part, S, WIDTH, PARTS)
        x *= tl.sigmoid(x)
        if part < 2:
            x *= tl.rsqrt(tl.sum(x * x) + _LENGTH_EPSILON)
        tl.store(slot + S.starts[part] + column, x, mask)

    index = tl.arange(0, S.tiles[3])
    is_head = index < S.heads_per_key
    value_head = head * S.heads_per_key + index
    betas = tl.sigmoid(_input(chunk, position, 3, S, WIDTH, PARTS))
    steps = _input(chunk, position, 4, S, WIDTH, PARTS) + tl.load(biases + value_head, is_head, 0.0)
    softplus = tl.where(steps > 20, steps, tl.log(1 + tl.exp(steps)))
    decays = tl.exp(-tl.load(rates + value_head, is_head, 0.0) * softplus)
    tl.store(slot + S.starts[3] + index, betas, is_head)
    tl.store(slot + S.starts[4] + index, decays, is_head)

    # A snapshot may need the oldest slots of the chunk's own ring, which `finish` overwrites.
    for save in range(first_save, end_save):
        stop, target = _save(plan, num_rows, save)
        if target != table and position == tl.minimum(stop, end - 1):
            for kept in range(tl.maximum(stop + 1 - S.num_taps, 0), stop):
                _keep(chunk, target, kept, 3, S, WIDTH, PARTS)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def recur(
    mixed: tl.tensor,
    planes: tl.tensor,
    tables: tl.tensor,
    plan: tl.tensor,
    num_rows: int,
    layer: int,
    S: tl.constexpr,
) -> None:
    """Takes one tile of one value head's matrix through some chunks."""
    await_previous_kernel()
    cache = planes, tables, layer
    head = tl.program_id(1)
    run: tl.constexpr = S.run
    first_key = tl.arange(0, S.tiles[0] // run)[:, None, None] * run
    key = first_key + tl.arange(0, run)[None, None, :]
    column = tl.arange(0, _COLUMNS)[None, :, None]
    is_key = first_key < S.key_size
    is_value = tl.program_id(0) * _COLUMNS + column < S.value_size
    floats = head * S.matrix_floats + (tl.program_id(0) * S.key_size + first_key) * _COLUMNS
    floats += column * run
    own = head % S.heads_per_key
    values = S.starts[2] + own * S.value_size + tl.program_id(0) * _COLUMNS + column
    for owner in range(tl.program_id(2), tl.load(plan), tl.num_programs(2)):
        _, start, end, table, position, first_save, end_save, offset = _chunk(plan, num_rows, owner)
        matrix = tl.zeros([key.shape[0], _COLUMNS, run], tl.float32)
        if position > 0:
            matrix = tl.load(_tile_of(cache, table, floats, is_key, S), is_key, 0.0)
        if position > start:  # the matrix has taken this token already
            slot = _slot(mixed, start + offset, head // S.heads_per_key, S)
            tl.store(slot + values, _times(tl.load(slot + key, is_key, 0.0), matrix), is_value)
        for save in range(first_save, end_save + 1):
            stop, target = end, table
            if save < end_save:
                stop, target = _save(plan, num_rows, save)
            for row in tl.range(position + offset, stop + offset, num_stages=3):
                slot = _slot(mixed, row, head // S.heads_per_key, S)
                keys = tl.load(slot + S.starts[1] + key, is_key, 0.0)
                matrix *= tl.load(slot + S.starts[4] + own)
                error = tl.load(slot + values, is_value, 0.0) - _times(keys, matrix)
                matrix += keys * (tl.load(slot + S.starts[3] + own) * error)
                tl.store(slot + values, _times(tl.load(slot + key, is_key, 0.0), matrix), is_value)
            position = stop
            if save < end_save:
                tl.store(_tile_of(cache, target, floats, is_key, S), matrix, is_key)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def finish(
    output: tl.tensor,
    mixed: tl.tensor,
    inputs: tl.tensor,
    norm: tl.tensor,
    epsilon: float,
    planes: tl.tensor,
    tables: tl.tensor,
    plan: tl.tensor,
    num_rows: int,
    layer: int,
    S: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Normalises and gates one key head's outputs for one row, and puts its inputs in the ring.

    A padding token gets zeros, as in attention.
    """
    await_previous_kernel()
    owner, position = _row(plan)
    head = tl.program_id(1)
    index = tl.arange(0, S.tiles[3])[:, None]
    column = tl.arange(0, S.value_tile)[None, :]
    mask = (index < S.heads_per_key) & (column < S.value_size)
    values = index * S.value_size + column
    targets = output + head * S.sizes[2] + values
    row_width: tl.constexpr = S.num_value_heads * S.value_size
    if owner == _NO_CHUNK:
        tl.store(targets + position.to(tl.int64) * row_width, 0.0, mask & (position >= 0))
        return
    first_token, start, end, table, _, _, _, _ = _chunk(plan, num_rows, owner)
    if position < start:
        return
    token = (first_token + position - start).to(tl.int64)
    x = tl.load(_slot(mixed, tl.program_id(0), head, S) + S.starts[2] + values, mask, 0.0)
    gates = inputs + token * WIDTH + PARTS.gates[0] + head * PARTS.gates[1] + values
    gate = tl.load(gates, mask, 0.0).to(tl.float32)
    x *= S.key_size**-0.5
    x *= tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / S.value_size + epsilon)
    x *= tl.load(norm + column, column < S.value_size) * gate * tl.sigmoid(gate)
    tl.store(targets + token * row_width, x, mask)
    if table != _NO_STATE and position >= end - S.num_slots:
        chunk = inputs + (token - position) * WIDTH, start, (planes, tables, layer), table
        _keep(chunk, table, position, 5, S, WIDTH, PARTS)


@triton.jit
def _row(plan: tl.tensor) -> tl.tuple:
    record = plan + 1 + 2 * tl.program_id(0)
    return tl.load(record), tl.load(record + 1)


@triton.jit
def _chunk(plan: tl.tensor, num_rows: tl.tensor, index: tl.tensor) -> tl.tuple:
    record = plan + 1 + 2 * num_rows + index * _CHUNK_SIZE
    return [tl.load(record + field) for field in (0, 1, 2, 3, 4, 5, 6, 7)]


@triton.jit
def _save(plan: tl.tensor, num_rows: tl.tensor, index: tl.tensor) -> tl.tuple:
    record = plan + 1 + (2 + _CHUNK_SIZE) * num_rows + 2 * index
    return tl.load(record), tl.load(record + 1)


@triton.jit
def _slot(mixed: tl.tensor, row: tl.tensor, key_head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return mixed + (tl.cast(row, tl.int64) * S.num_key_heads + key_head) * S.slot_floats


@triton.jit
def _times(vector: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(vector * matrix, axis=0, keep_dims=True), axis=2, keep_dims=True)


@triton.jit
def _input(
    chunk: tl.tuple,
    position: tl.tensor,
    PART: tl.constexpr,
    S: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """One part of a token's inputs for this key head: from the batch, the ring, or zeros."""
    rows, start, cache, table = chunk
    column = tl.arange(0, S.tiles[PART])
    mask = column < S.sizes[PART]
    if position >= start:
        first = PARTS[PART][0] + tl.program_id(1) * PARTS[PART][1]
        x = tl.load(rows + tl.cast(position, tl.int64) * WIDTH + first + column, mask, 0.0)
        values = x.to(tl.float32)
    else:
        is_held = mask & (position >= 0)
        values = tl.load(_in_ring(cache, table, position, is_held, PART, S), is_held, 0.0)
    return values


@triton.jit
def _keep(
    chunk: tl.tuple,
    table: tl.tensor,
    position: tl.tensor,
    NUM_PARTS: tl.constexpr,
    S: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Puts the first parts of a token's inputs in a state's ring."""
    for part in tl.static_range(NUM_PARTS):
        mask = tl.arange(0, S.tiles[part]) < S.sizes[part]
        values = _input(chunk, position, part, S, WIDTH, PARTS)
        tl.store(_in_ring(chunk[2], table, position, mask, part, S), values, mask)


@triton.jit
def _in_ring(
    cache: tl.tuple,
    table: tl.tensor,
    position: tl.tensor,
    mask: tl.tensor,
    PART: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    slot = tl.program_id(1) * S.num_slots + position % S.num_slots
    first = S.num_value_heads * S.matrix_floats + slot * S.slot_floats + S.starts[PART]
    offsets = _offsets(cache, table, first + tl.arange(0, S.tiles[PART]), mask, S)
    return load_pointer(cache[0], tl.float32) + offsets


@triton.jit
def _tile_of(
    cache: tl.tuple, table: tl.tensor, floats: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """A tile of a matrix, from the first float of each of its runs."""
    run: tl.constexpr = S.run
    starts = (
        _offsets(cache, table, floats, mask, S) // run * run
    )  # shows the compiler the alignment
    return load_pointer(cache[0], tl.float32) + starts + tl.arange(0, run)[None, None, :]


@triton.jit
def _offsets(
    cache: tl.tuple, table: tl.tensor, floats: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Where some of a layer's floats of one state are in the cache."""
    planes, tables, layer = cache
    plane_floats = (tl.load(planes + 1) - tl.load(planes)) // 4
    floats += layer * S.layer_floats
    piece = floats // S.piece_floats
    block = tl.load(tables + table + piece // S.num_planes, mask, 0).to(tl.int64)
    within = block * S.piece_floats + floats % S.piece_floats
    return piece % S.num_planes * plane_floats + within
