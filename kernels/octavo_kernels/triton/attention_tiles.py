"""The shapes of attention's tiles, chosen to fit a card's registers and shared memory.

`make check-kernels` compiles each choice, and `make bench-gpu` times some alternatives.
"""

from typing import NamedTuple

import torch
import triton

from octavo_kernels.triton.card import MAX_REGISTERS, REGISTERS_PER_SM, RESERVED_SHARED_BYTES, Card

DECODE_ROWS = 16  # the height of the tensor cores' instruction
_STAGES = 5  # the block table's load takes two, which leaves two buffers for keys and values


class Tile(NamedTuple):
    """One launch of `paged_attention`: its tile, its compiler options, and its occupancy."""

    rows: int
    keys: int
    num_warps: int
    programs_per_sm: int
    num_stages: int = _STAGES
    any_height: bool = False  # whether it adds in the same order as a tile of any other height

    @property
    def max_registers(self) -> int:
        """The limit for each thread. Without it, ptxas may pick a lower limit, and spill."""
        threads = 32 * self.num_warps * self.programs_per_sm
        return min(REGISTERS_PER_SM // threads // 8 * 8, MAX_REGISTERS)


class Tiles(NamedTuple):
    """The tile for chunks whose rows fit in a small one, and the tile for longer chunks."""

    decode: Tile
    prefill: Tile | None  # if None, all chunks take the decode tile


def head_tile(head_size: int) -> int:
    return max(DECODE_ROWS, int(triton.next_power_of_2(head_size)))


def choose(
    card: Card, head_size: int, dtype: torch.dtype, kv_dtype: torch.dtype, deterministic: bool
) -> Tiles:
    """In deterministic mode, both tiles take the same keys at a time, and add in the same order."""
    width = head_tile(head_size)

    def within_shared_memory(tile: Tile) -> Tile:
        """Counts the queries, two buffers of keys and of values, and the weights."""
        of_rows = tile.rows * (width + tile.keys) * dtype.itemsize
        needed = of_rows + 4 * tile.keys * width * kv_dtype.itemsize
        fitting = (card.shared_bytes + RESERVED_SHARED_BYTES) // (needed + RESERVED_SHARED_BYTES)
        if not fitting and tile.keys > DECODE_ROWS:
            return within_shared_memory(tile._replace(keys=tile.keys // 2))
        return tile._replace(programs_per_sm=max(1, min(tile.programs_per_sm, fitting)))

    if dtype.itemsize > 2:  # tensor cores cannot multiply float32 exactly
        tile = Tile(DECODE_ROWS, 16 if width > 64 else 32, 8, 1)
        if width > 128 and kv_dtype != dtype:  # widening such keys ahead of their use would spill
            tile = tile._replace(num_stages=1)
        return Tiles(within_shared_memory(tile), None)
    if width > 256:  # four warps would spill, so pairs of warps compute the same scores
        decode, prefill = Tile(DECODE_ROWS, 32, 8, 1), Tile(32, 32, 8, 1)
    elif width > 128 or kv_dtype not in (dtype, torch.int8):
        decode, prefill = Tile(DECODE_ROWS, 32, 4, 2), Tile(32, 32, 4, 2)
    else:
        decode = Tile(DECODE_ROWS, 64, 4, 2)
        prefill = Tile(128, 64 if kv_dtype == dtype else 32, 8, 1)  # 64 rows for each warp group
        if kv_dtype != dtype and not card.multiplies_from_shared_memory:  # 128 rows would spill
            prefill = Tile(64, 32, 4, 2)
    decode, prefill = within_shared_memory(decode), within_shared_memory(prefill)
    if not deterministic:
        return Tiles(decode, prefill)
    # A segment's sums are held beside the total, which leaves a large tile few registers.
    if prefill.rows < 128:
        return Tiles(decode, None)
    keys = min(decode.keys, prefill.keys, 64 if card.multiplies_from_shared_memory else 32)
    return Tiles(*(tile._replace(keys=keys, any_height=True) for tile in (decode, prefill)))
