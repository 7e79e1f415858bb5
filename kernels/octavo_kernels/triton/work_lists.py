"""Plans attention on the host: which program reads which part of which context.

A row is one (token, query head of one KV head), and a tile is some rows of one chunk. An item is a
tile with a range of its context. A tile whose context is split has several items, and the last
item to finish merges their partial results. One list serves every KV head.

A list's size and its launch grid depend only on the step's number of tokens, so a CUDA graph can
replay any lengths.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from triton import cdiv

Ints = NDArray[np.int64]
Array = TypeVar("Array")

# As the kernels read them. `table` is a chunk's index, until `with_tables` replaces it.
ITEM_FIELDS: tuple[str, ...] = ("first_row", "num_rows", "position", "table", "start", "stop")
ITEM_FIELDS += ("partial", "first_partial", "num_partials")  # the item's, then its tile's
NO_PARTIAL = -1  # the item has its tile's whole context, and writes the output

# In deterministic mode, segment i starts at position 128 * i * i in every batch, so that prefill
# and decode round alike. Segments grow so that few cover a long context. The last is unbounded.
NUM_SEGMENTS = 32
FIRST_SEGMENT_LENGTH = 128
_SEGMENT_STARTS = FIRST_SEGMENT_LENGTH * np.arange(NUM_SEGMENTS) ** 2
_SHORTEST_PREFILL_SPLIT = 16  # key tiles; a shorter split would not repay its merge
_MAX_PROGRAMS = 65535  # CUDA's limit on a grid's second dimension


class RowTiles(NamedTuple):
    """Tiles, as columns. A tile attends to the positions from `begin` up to `end`."""

    first_row: Ints
    num_rows: Ints
    position: Ints  # of its first row's token
    chunk_index: Ints
    begin: Ints
    end: Ints


class Chunks(NamedTuple):
    """A step's chunks, as columns."""

    first_row: Ints
    num_rows: Ints
    position: Ints
    chunk_index: Ints

    def where(self, mask: NDArray[np.bool_]) -> "Chunks":
        return Chunks._make(column[mask] for column in self)


class WorkList(NamedTuple, Generic[Array]):
    """Program `p` runs the items from `item_starts[p]` up to `item_starts[p + 1]`."""

    item_starts: Array
    items: Array  # records of ITEM_FIELDS


class Sizes(NamedTuple):
    """The most that a work list needs, for any step of some number of tokens."""

    programs: int
    items: int
    partials: int

    def lengths(self) -> WorkList[int]:
        return WorkList(self.programs + 1, self.items * len(ITEM_FIELDS))


class _Items(NamedTuple):
    """Items in the order of their tiles and then their positions, as columns."""

    tile: Ints
    start: Ints
    program: Ints


@dataclass(frozen=True)
class WorkDivider:
    """Makes the work lists for one shape of tile. A subclass says how the work is divided."""

    row_tile: int
    key_tile: int
    heads_per_kv: int  # query heads for each KV head
    concurrency: int  # how many programs the card runs at once for each KV head

    def sizes(self, num_tokens: int) -> Sizes:
        raise NotImplementedError

    def plan(self, chunks: Chunks, window: int, num_tokens: int) -> WorkList[NDArray[np.int32]]:
        sizes = self.sizes(num_tokens)
        work = WorkList(*(np.zeros(length, np.int32) for length in sizes.lengths()))
        if not len(chunks.first_row):
            return work
        tiles = self._tiles(chunks, window)
        tile, start, program = self._divide(tiles, sizes.programs)
        counts = np.bincount(tile)
        stop = np.append(start[1:], 0)
        stop[counts.cumsum() - 1] = tiles.end
        is_partial = counts[tile] > 1
        partial = np.where(is_partial, is_partial.cumsum() - 1, NO_PARTIAL)
        partials = partial, partial[_starts(counts)[tile]], counts[tile]
        items = np.stack([*(column[tile] for column in tiles[:4]), start, stop, *partials], axis=1)
        work.items[: items.size] = items[program.argsort(kind="stable")].flatten()
        work.item_starts[1:] = np.bincount(program, minlength=sizes.programs).cumsum()
        return work

    def _divide(self, tiles: RowTiles, num_programs: int) -> _Items:
        raise NotImplementedError

    def _max_tiles(self, num_tokens: int) -> int:
        return num_tokens * int(cdiv(self.heads_per_kv, self.row_tile))

    def _tiles(self, chunks: Chunks, window: int) -> RowTiles:
        chunk, index = _expand(cdiv(chunks.num_rows, self.row_tile))
        offset = index * self.row_tile
        num_rows = np.minimum(chunks.num_rows[chunk] - offset, self.row_tile)
        position = chunks.position[chunk] + offset // self.heads_per_kv
        end = chunks.position[chunk] + (offset + num_rows - 1) // self.heads_per_kv + 1
        begin = np.maximum(position + 1 - window, 0) if window else np.zeros_like(position)
        begin -= begin % self.key_tile
        first_row = chunks.first_row[chunk] + offset
        return RowTiles(first_row, num_rows, position, chunks.chunk_index[chunk], begin, end)


@dataclass(frozen=True)
class EqualShares(WorkDivider):
    """Lays all the contexts end to end, and gives each program an equal share of that line.

    This is Stream-K. It suits decodes, whose contexts may differ a thousandfold.
    """

    def sizes(self, num_tokens: int) -> Sizes:
        programs = self.concurrency
        tiles = self._max_tiles(num_tokens)
        return Sizes(programs, tiles + programs, self._max_split_tiles(num_tokens) + programs)

    def _max_split_tiles(self, num_tokens: int) -> int:
        return min(self.concurrency - 1, self._max_tiles(num_tokens))

    def _divide(self, tiles: RowTiles, num_programs: int) -> _Items:
        costs = np.maximum(tiles.end - tiles.begin, self.key_tile)  # a loop runs at least once
        firsts = _starts(costs)
        bounds = np.arange(num_programs) * costs.sum() // num_programs
        tile = firsts.searchsorted(bounds, side="right") - 1
        skipped = (bounds - firsts[tile]) // self.key_tile
        cuts, others = self._cuts(tiles, tile, tiles.begin[tile] + skipped * self.key_tile)
        places = np.unique(np.concatenate([_places(np.arange(len(costs)), tiles.begin), others]))
        program = cuts.searchsorted(places, side="right") - 1
        return _Items(places >> 32, places & 0xFFFFFFFF, program)

    def _cuts(self, tiles: RowTiles, tile: Ints, position: Ints) -> tuple[Ints, Ints]:
        """The place where each program starts, and all the places where an item must start."""
        cuts = _places(tile, position)
        return cuts, cuts


@dataclass(frozen=True)
class EqualSharesOfSegments(EqualShares):
    """For deterministic mode. A context is either whole, or split into all of its segments."""

    def sizes(self, num_tokens: int) -> Sizes:
        sizes = super().sizes(num_tokens)
        partials = self._max_split_tiles(num_tokens) * NUM_SEGMENTS
        return sizes._replace(items=sizes.items + partials, partials=partials)

    def _cuts(self, tiles: RowTiles, tile: Ints, position: Ints) -> tuple[Ints, Ints]:
        begin = tiles.begin[tile]
        segment = _SEGMENT_STARTS.searchsorted(position, side="right") - 1
        position = np.maximum(_SEGMENT_STARTS[segment], begin)
        is_inside = _inner_segments(tiles)[tile] & (position > begin)[:, None]
        return _places(tile, position), _places(tile[:, None], _SEGMENT_STARTS)[is_inside]


@dataclass(frozen=True)
class LongestFirst(WorkDivider):
    """Gives each tile a program, longest first, so that the short tiles fill the last wave.

    It suits prefill, which usually has many tiles. If there are few, their contexts are split.
    """

    def sizes(self, num_tokens: int) -> Sizes:
        splits = 2 * self.concurrency
        programs = min(num_tokens * self.heads_per_kv // self.row_tile + splits, _MAX_PROGRAMS)
        return Sizes(programs, self._max_tiles(num_tokens) + splits, 2 * splits)

    def _divide(self, tiles: RowTiles, num_programs: int) -> _Items:
        lengths = cdiv(tiles.end - tiles.begin, self.key_tile)
        longest = max(cdiv(lengths.sum(), 2 * self.concurrency), _SHORTEST_PREFILL_SPLIT)
        tile, start, costs = self._split(tiles, lengths, longest)
        return _Items(tile, start, np.argsort(-costs, kind="stable").argsort() % num_programs)

    def _split(self, tiles: RowTiles, lengths: Ints, longest: int) -> tuple[Ints, Ints, Ints]:
        """Each item's tile, start and cost. Lengths and costs are in key tiles."""
        # Round to nearest. Rounding up, tiles of similar length would leave a last wave half empty.
        counts = np.maximum((lengths + longest // 2) // longest, 1)
        tile, index = _expand(counts)
        skipped = lengths[tile] * index // counts[tile]
        return tile, tiles.begin[tile] + skipped * self.key_tile, (lengths // counts)[tile]


@dataclass(frozen=True)
class LongestSegmentsFirst(LongestFirst):
    """For deterministic mode. The longest contexts are split into all of their segments."""

    def sizes(self, num_tokens: int) -> Sizes:
        sizes = super().sizes(num_tokens)
        return sizes._replace(items=sizes.items + self._max_partials, partials=self._max_partials)

    @property
    def _max_partials(self) -> int:
        return max(8 * self.concurrency, NUM_SEGMENTS)

    def _split(self, tiles: RowTiles, lengths: Ints, longest: int) -> tuple[Ints, Ints, Ints]:
        is_cut = _inner_segments(tiles) & (lengths > longest)[:, None]
        order = np.argsort(-lengths, kind="stable")
        is_cut[order[(1 + is_cut.sum(axis=1))[order].cumsum() > self._max_partials]] = False
        every = np.arange(len(lengths))
        cuts = _places(every[:, None], _SEGMENT_STARTS)[is_cut]
        firsts = np.sort(np.concatenate([_places(every, tiles.begin), cuts]))
        ends = np.sort(np.concatenate([_places(every, tiles.end), cuts]))
        return firsts >> 32, firsts & 0xFFFFFFFF, cdiv(ends - firsts, self.key_tile)


def with_tables(
    work: WorkList[NDArray[np.int32]], table_starts: NDArray[np.int32]
) -> WorkList[NDArray[np.int32]]:
    """The list for one KV group, whose items then say where their block tables start."""
    items = work.items.copy()
    tables = items[ITEM_FIELDS.index("table") :: len(ITEM_FIELDS)][: work.item_starts[-1]]
    tables[:] = table_starts[tables]
    return work._replace(items=items)


def _inner_segments(tiles: RowTiles) -> NDArray[np.bool_]:
    """[tiles, segments]: whether the segment starts inside the tile's context."""
    return (tiles.begin[:, None] < _SEGMENT_STARTS) & (tiles.end[:, None] > _SEGMENT_STARTS)


def _places(tile: Ints, position: Ints) -> Ints:
    """One integer for each (tile, position), which sort as those pairs do."""
    return tile << 32 | position


def _starts(lengths: Ints) -> Ints:
    return np.cumsum(lengths, dtype=np.int64) - lengths


def _expand(counts: Ints) -> tuple[Ints, Ints]:
    """For each of `counts.sum()` pieces: its owner, and its index among that owner's."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - _starts(counts)[owner]
