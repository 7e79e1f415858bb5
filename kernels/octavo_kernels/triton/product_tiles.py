"""The short list of tiles that a matrix product chooses among.

`make check-kernels` compiles them all, and `tuning.py` times them on the card.
"""

from typing import NamedTuple

import torch

from octavo_common.integers import cdiv
from octavo_kernels.triton.card import Card
from octavo_kernels.triton.packing import SPAN, Matrix

_MAX_SEGMENTS = 8
_SHORTEST_SEGMENT = 4 * SPAN  # a shorter segment would barely fill its pipeline
_SPLIT_BELOW = 16384  # outputs times segments: two programs for each SM of a large card
# A larger batch has enough programs, and its partial sums would take too much memory.
MOST_SPLIT_ROWS = 256
_DEEPEST = 512  # FP8 would spill in a deeper tile


class Tile(NamedTuple):
    """One program's share of a product, and its compiler options."""

    rows: int
    columns: int
    depth: int  # the inputs in one iteration of the loop
    num_warps: int
    num_stages: int
    splits: bool = False  # whether each segment of a sum gets a program of its own

    def __str__(self) -> str:
        split = ", split" * self.splits
        return f"{self.rows}x{self.columns}x{self.depth}, {self.num_warps} warps{split}"

    @property
    def fills_warp_group(self) -> bool:
        """Whether the tile is large enough for the warp-group instructions of sm_90 and sm_100."""
        return self.columns >= 64 and self.num_warps >= 4 and self.rows >= 16


# Each list starts with the tile whose bits define a deterministic answer. On sm_90 that tile uses
# the same instruction as the large tiles. Tiles for few rows are narrow and deep, so that every SM
# reads weights.
_DIRECT = [  # for 16 bits; 8-bit operands go twice as deep, up to _DEEPEST
    Tile(16, 64, 128, 4, 6),
    Tile(16, 16, 512, 2, 4),
    Tile(8, 16, 512, 1, 4),
    Tile(64, 32, 128, 4, 6),
    Tile(64, 64, 128, 4, 4),
    Tile(128, 64, 64, 4, 5),
    Tile(128, 128, 64, 8, 4),
    Tile(256, 128, 64, 8, 4),
]
# For few rows a warp has 32 columns, or else the loop's overhead would rival the unpacking.
_BY_SPANS = [
    Tile(16, 128, SPAN, 4, 4, splits=True),
    Tile(16, 64, SPAN, 2, 4, splits=True),
    Tile(8, 64, SPAN, 2, 5, splits=True),
    Tile(64, 64, SPAN, 4, 4, splits=True),
    Tile(64, 128, SPAN, 8, 4),
]
# By `Card.multiplies_from_shared_memory`. Other cards lack the registers for 128 rows.
_LARGE_BY_SPANS = {True: Tile(128, 128, SPAN, 8, 4), False: Tile(64, 256, SPAN, 8, 3)}
# This tile unpacks each weight half as often. It fits only if the sums need no second set of
# registers.
_TALL_UNPACKED = Tile(256, 128, SPAN, 8, 3)
_FLOAT32 = [Tile(32, 32, 32, 8, 3)]
_FLOAT32_BY_SPANS = [Tile(16, 32, SPAN, 8, 2)]


def all_tiles(
    card: Card, matrix: Matrix, *, is_stack: bool, activates_all: bool, deterministic: bool
) -> list[Tile]:
    """The matrix's tiles for any number of rows, with as many stages as the card has room for.

    `activates_all` means an activation with no gate. A gate would halve the values to activate.
    """
    by_spans = matrix.is_unpacked or matrix.fields.scalings is not None
    if matrix.input_dtype == torch.float32:
        tiles = _FLOAT32_BY_SPANS if by_spans else _FLOAT32
    elif by_spans:
        tiles = [*_BY_SPANS, _LARGE_BY_SPANS[card.multiplies_from_shared_memory]]
        if card.multiplies_from_shared_memory and matrix.is_unpacked and not is_stack:
            tiles.append(_TALL_UNPACKED)
    else:
        factor = 2 // matrix.input_dtype.itemsize
        tiles = [tile._replace(depth=min(factor * tile.depth, _DEEPEST)) for tile in _DIRECT]
    if not card.multiplies_from_shared_memory:  # a lone warp would spill
        tiles = [tile for tile in tiles if tile.num_warps > 1]
    if activates_all or (is_stack and not card.multiplies_from_shared_memory):
        tiles = [tile for tile in tiles if tile.rows <= 128]  # a taller one would spill
    if deterministic and card.multiplies_from_shared_memory and _rounds_by_instruction(matrix):
        tiles = [tile for tile in tiles if tile.fills_warp_group]
    # The widest tile would spill with two planes of codes, for experts or for 3-bit weights.
    if matrix.layout.high_width and (is_stack or matrix.layout.low_width == 2):
        tiles = [tile for tile in tiles if tile.columns <= 128]
    if is_stack or segment_depth(matrix) >= matrix.num_inputs:
        tiles = [tile._replace(splits=False) for tile in tiles]
    elif deterministic:  # the largest tiles lack registers for a segment's sums and the total
        tiles = [tile for tile in tiles if max(tile.rows, tile.columns) <= 128]
    return [_fitted(card, matrix, tile) for tile in tiles]


def suited(tiles: list[Tile], rows: int) -> list[Tile]:
    """The tiles that are worth timing on a batch of this size.

    A tile taller than the first must be at least half full, and none may be far shorter than the
    tallest.
    """
    fitting = [tile for tile in tiles if tile.rows <= max(2 * rows, tiles[0].rows)]
    fitting = [tile for tile in fitting if rows <= MOST_SPLIT_ROWS or not tile.splits]
    tallest = max(tile.rows for tile in fitting)
    return [tile for tile in fitting if 4 * tile.rows >= tallest]


def segment_depth(matrix: Matrix) -> int:
    """The inputs in each segment of a sum. This depends only on the matrix's shape.

    Unpacking keeps a warp busy, so a narrow matrix needs more programs than it has tiles.
    """
    most = min(
        _MAX_SEGMENTS, _SPLIT_BELOW // matrix.num_rows, matrix.num_inputs // _SHORTEST_SEGMENT
    )
    segments = max(1, most) if matrix.is_unpacked else 1
    return cdiv(matrix.num_inputs, segments * SPAN) * SPAN


def _rounds_by_instruction(matrix: Matrix) -> bool:
    """Whether a tile smaller than a warp group would give different bits from the larger tiles.

    For the older instruction, Triton widens FP8 first, and reorders the inputs of unpacked weights.
    """
    is_unpacked_to_16_bits = matrix.is_unpacked and matrix.input_dtype.itemsize == 2
    return is_unpacked_to_16_bits or matrix.input_dtype == torch.float8_e4m3fn


def _fitted(card: Card, matrix: Matrix, tile: Tile) -> Tile:
    layout = matrix.layout
    bits = layout.low_width + layout.high_width or 8 * matrix.fields.codes.itemsize
    scalings = matrix.fields.scalings
    column_bytes = tile.depth * bits // 8 + (0 if scalings is None else 4 * scalings.shape[2])
    stage_bytes = tile.rows * tile.depth * matrix.input_dtype.itemsize + tile.columns * column_bytes
    # The stage that is being multiplied needs no buffer for an operand that is in registers.
    in_registers = stage_bytes
    if card.multiplies_from_shared_memory:
        in_registers = tile.columns * column_bytes * matrix.is_unpacked
    fitting = (card.shared_bytes + in_registers) // stage_bytes
    return tile._replace(num_stages=min(tile.num_stages, fitting))
