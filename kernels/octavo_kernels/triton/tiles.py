"""The shapes of the kernels' tiles, chosen to fit a card's registers and shared memory.

`make check-kernels` compiles each choice, and `make bench-gpu` times others beside them.
"""

from typing import NamedTuple

import torch
import triton

DECODE_ROWS = 16  # the fewest that tl.dot accepts, as it does of any dimension
REGISTERS_PER_SM = 64 << 10
RESERVED_SHARED_BYTES = 1 << 10  # CUDA's own, for each program
_MAX_REGISTERS = 255  # of a thread
_STAGES = 5  # the block table's load takes two, which leaves two buffers for keys and values


class Card(NamedTuple):
    """What the kernels' launches depend on."""

    name: str
    num_sms: int
    shared_bytes: int  # the most that one program may have


INTERPRETER = Card("interpreter", 3, 227 << 10)  # few SMs, but enough that contexts are split


class Tile(NamedTuple):
    """One launch of `paged_attention`: its tile, its compiler options, and its occupancy."""

    rows: int
    keys: int
    num_warps: int
    programs_per_sm: int
    num_stages: int = _STAGES

    @property
    def max_registers(self) -> int:
        """Of a thread. Left to itself, ptxas may pick a lower limit, and spill."""
        threads = 32 * self.num_warps * self.programs_per_sm
        return min(REGISTERS_PER_SM // threads // 8 * 8, _MAX_REGISTERS)


class Tiles(NamedTuple):
    """The tile for chunks whose rows fit in a small one, and the tile for longer chunks."""

    decode: Tile
    prefill: Tile | None  # without one, all chunks take the first


def product_tile(dtype: torch.dtype) -> tuple[int, int]:
    """The side of a matrix product's tile, and its warps.

    Without tensor cores, which float32 cannot use, a thread holds whole rows of both inputs.
    """
    return (32, 8) if dtype.itemsize > 2 else (64, 4)


def head_tile(head_size: int) -> int:
    return max(DECODE_ROWS, int(triton.next_power_of_2(head_size)))


def choose(
    card: Card, head_size: int, dtype: torch.dtype, kv_dtype: torch.dtype, deterministic: bool
) -> Tiles:
    """Deterministic attention has one tile, since tiles of two shapes would round differently."""
    width = head_tile(head_size)

    def within_shared_memory(tile: Tile) -> Tile:
        """Counts the queries, two buffers of keys and of values, and the weights."""
        of_rows = tile.rows * (width + tile.keys) * dtype.itemsize
        needed = of_rows + 4 * tile.keys * width * kv_dtype.itemsize
        fitting = (card.shared_bytes + RESERVED_SHARED_BYTES) // (needed + RESERVED_SHARED_BYTES)
        if not fitting and tile.keys > DECODE_ROWS:
            return within_shared_memory(tile._replace(keys=tile.keys // 2))
        return tile._replace(programs_per_sm=max(1, min(tile.programs_per_sm, fitting)))

    if dtype.itemsize > 2:  # which tensor cores cannot multiply
        tile = Tile(DECODE_ROWS, 16 if width > 64 else 32, 8, 1)
        if width > 128 and kv_dtype != dtype:  # widening such keys ahead of their use would spill
            tile = tile._replace(num_stages=1)
        return Tiles(within_shared_memory(tile), None)
    if width > 128 or kv_dtype not in (dtype, torch.int8):
        decode, prefill = Tile(DECODE_ROWS, 32, 4, 2), Tile(32, 32, 4, 2)
    else:
        # Scales, padded heads and fixed segments each need more than a third of the registers.
        is_plain = kv_dtype == dtype and head_size == width and not deterministic
        decode = Tile(DECODE_ROWS, 64, 4, 3 if is_plain else 2)
        prefill = Tile(128, 64 if kv_dtype == dtype else 32, 8, 1)  # 64 rows for each warp group
    return Tiles(
        within_shared_memory(decode), None if deterministic else within_shared_memory(prefill)
    )
