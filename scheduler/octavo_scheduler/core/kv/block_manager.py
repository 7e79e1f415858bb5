"""One worker's block tables: which blocks each sequence holds, and which it shares."""

from itertools import chain, count, takewhile
from typing import NamedTuple

from octavo_scheduler.core.kv.block_pool import NO_BLOCK, BlockPool
from octavo_scheduler.core.kv.prefix_cache import PrefixCache
from octavo_scheduler.core.kv.windows import SlidingWindows, WindowEntry
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.sequence import Sequence


class Allocation(NamedTuple):
    """What it would take now to give blocks to a request's sequences, which have none."""

    hits: list[list[int]]  # for each sequence, the start of its table, from the prefix cache
    free_hits: set[int]  # the blocks among those that no sequence holds
    num_blocks: int  # the free blocks that its prefill needs, if the awaited ones are computed
    awaited: list[bytes]  # the hashes of its blocks that another request has promised
    window_entries: list[WindowEntry]


class BlockManager:
    """Fills sequences' block tables from one worker's pool.

    One rule keeps sharing safe: before a sequence writes its last token, that token's block is its
    own (copy on write). Every earlier block holds the same tokens for all who share it.
    """

    def __init__(self, limits: Limits) -> None:
        self._block_size = limits.block_size
        self._group_windows = limits.group_windows
        self.num_groups = len(limits.group_windows)
        self.pool = BlockPool(limits.num_blocks)
        self.prefix_cache = PrefixCache(self.pool, limits)
        self.windows: SlidingWindows | None = None
        if any(limits.group_windows):
            self.windows = SlidingWindows(limits, self.pool, self.prefix_cache)
        self._sequence_ids = count()
        self.released: list[int] = []  # the ids of freed sequences, until a step tells the worker

    def plan_allocation(
        self, sequences: list[Sequence], max_cached_tokens: int, is_swapped: bool
    ) -> Allocation:
        """Looks the sequences up in the prefix cache, and changes nothing."""
        all_hashes = [self._shareable_hashes(sequence) for sequence in sequences]
        max_hits = max_cached_tokens // self._block_size
        if self.windows and is_swapped:
            # It needs the window at its last token, and a hit brings the one at the hit's end.
            max_hits = 0
        elif self.windows and len(sequences) > 1:
            # All siblings must get the same hit. With different ones they would not share the
            # prompt's blocks, and the request might never fit the pool.
            common = takewhile(lambda each: len(set(each)) == 1, zip(*all_hashes, strict=False))
            max_hits = min(max_hits, len(list(common)))
        hits = []
        writers: dict[bytes, Sequence] = {}  # of each block that is not cached
        awaited: dict[bytes, None] = {}  # a set that keeps its order
        entries: list[WindowEntry] = []
        num_blocks = 0
        for sequence, hashes in zip(sequences, all_hashes, strict=True):
            hits.append(self.prefix_cache.find(hashes[:max_hits]))
            cached = len(hits[-1]) // self.num_groups
            is_promised = self.prefix_cache.promised.__contains__
            awaited.update(dict.fromkeys(takewhile(is_promised, hashes[cached:max_hits])))
            start = cached + len(list(takewhile(writers.__contains__, hashes[cached:])))
            if self.windows:
                position = len(sequence.tokens) - 1 if is_swapped else start * self._block_size
                known = {} if is_swapped else writers
                entries += self.windows.first_entries(sequence, position, hashes, cached, known)
                num_blocks += self.windows.blocks_to_fill_window(sequence, position)
            writers.update(dict.fromkeys(hashes[start:], sequence))
        held = self.pool.ref_counts
        free_hits = {block for block in chain(*hits) if not held[block]} - {NO_BLOCK}
        num_blocks += len(free_hits) + len({entry.content for entry in entries})
        num_blocks += self._group_windows.count(0) * (len(writers) - len(awaited) + len(sequences))
        return Allocation(hits, free_hits, num_blocks, list(awaited), entries)

    def allocate(self, sequences: list[Sequence], allocation: Allocation) -> None:
        """Gives the sequences blocks for all their tokens, so that no prefill is left half done.

        Siblings share the blocks that they have in common. They run in order, so the first
        computes those blocks before the others read them.
        """
        for found in allocation.hits:
            self.pool.share(found)  # before any block is allocated, which might evict them
        stride = self.num_groups
        allocated: dict[bytes, list[int]] = {}
        for sequence, found in zip(sequences, allocation.hits, strict=True):
            hashes = self._shareable_hashes(sequence)[len(found) // stride :]
            shared = takewhile(allocated.__contains__, hashes)
            from_siblings = [block for each in shared for block in allocated[each]]
            self.pool.share(from_siblings)
            hashes = hashes[len(from_siblings) // stride :]
            windows = self._group_windows * (len(hashes) + 1)
            own = [NO_BLOCK if window else self.pool.allocate() for window in windows]
            if sequence is not sequences[-1]:
                allocated |= {
                    each: own[i * stride : (i + 1) * stride] for i, each in enumerate(hashes)
                }
            sequence.id = self._next_id()
            sequence.block_table.extend(found + from_siblings + own)
            sequence.num_published_blocks = len(found) // stride
            sequence.skip_to((len(found) + len(from_siblings)) // stride * self._block_size)
            self.prefix_cache.promise(sequence)
        if self.windows:
            self.windows.allocate(allocation.window_entries)

    def capacity(self, sequence: Sequence) -> int:
        """The positions that the sequence's table covers."""
        return len(sequence.block_table) // self.num_groups * self._block_size

    def try_extend(self, sequence: Sequence) -> bool:
        """Adds a block of positions to the sequence's table, if the pool has enough."""
        if self.pool.num_free < self.num_groups:
            return False
        sequence.block_table.extend([self.pool.allocate() for _ in self._group_windows])
        return True

    def blocks_for_next_tokens(self, sequences: list[Sequence]) -> int:
        """How many blocks the sequences will need for the token after their last."""
        return self.num_groups * sum(len(s.tokens) % self._block_size == 0 for s in sequences)

    def prepare_to_grow(self, sequences: list[Sequence]) -> int:
        """Frees the blocks behind their windows. Returns how many free blocks `grow` would take."""
        needed = 0
        copies: dict[int, int] = {}  # of each shared block; its last holder needs none
        for sequence in sequences:
            if not sequence.num_tokens_to_compute:
                continue
            if self.windows:
                self.windows.slide(sequence)
                needed += len(self.windows.unfilled(sequence))
            if len(sequence.tokens) > self.capacity(sequence):
                needed += self.num_groups
                continue
            for last in sequence.block_table[-self.num_groups :]:
                if last != NO_BLOCK and self.pool.ref_counts[last] - copies.get(last, 0) > 1:
                    copies[last] = copies.get(last, 0) + 1
                    needed += 1
        return needed

    def grow(self, sequences: list[Sequence]) -> list[tuple[int, int]]:
        """Gives each sequence blocks of its own for its next chunk. Returns (from, to) to copy."""
        copies = []
        for sequence in sequences:
            if not sequence.num_tokens_to_compute:
                continue
            table = sequence.block_table
            for index in self.windows.unfilled(sequence) if self.windows else ():
                table[index] = self.pool.allocate()
            if len(sequence.tokens) > self.capacity(sequence):
                self.try_extend(sequence)
            for index in range(-self.num_groups, 0):
                if (shared := table[index]) != NO_BLOCK and self.pool.ref_counts[shared] > 1:
                    table[index] = self.pool.allocate()
                    self.pool.free([shared])
                    copies.append((shared, table[index]))
        return copies

    def fork(self, parent: Sequence) -> Sequence:
        """A copy of the sequence that shares all its blocks."""
        self.pool.share(parent.block_table)
        child = parent.copy()
        child.id = self._next_id()
        return child

    def roll_back(self, sequence: Sequence) -> None:
        """Drops the rejected part of a draft, and frees the blocks that held nothing else."""
        sequence.roll_back()
        kept = -(-sequence.num_computed_tokens // self._block_size) * self.num_groups
        self.pool.free(reversed(sequence.block_table[kept:]))
        del sequence.block_table[kept:]

    def free(self, sequence: Sequence) -> None:
        """Frees the blocks at once, even if a step in flight writes them: steps run in order."""
        self.prefix_cache.withdraw_promises(sequence)
        self.pool.free(reversed(sequence.block_table))  # so a prefix is evicted from its end
        self.released.append(sequence.id)
        sequence.reset()

    def _next_id(self) -> int:
        return next(self._sequence_ids) % 2**31

    def _shareable_hashes(self, sequence: Sequence) -> list[bytes]:
        """The hashes of the blocks before the one that holds the sequence's last token."""
        last_block = (len(sequence.tokens) - 1) // self._block_size
        return sequence.block_hashes(self._block_size)[:last_block]
