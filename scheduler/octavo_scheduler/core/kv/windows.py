"""The blocks of the KV groups that have a sliding window.

A sequence holds only those from its window's start to the end of its next chunk. The rest of such a
group's entries in its block table are NO_BLOCK.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from octavo_scheduler.core.kv.block_pool import NO_BLOCK, BlockPool
from octavo_scheduler.core.kv.prefix_cache import PrefixCache, first_in_window
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.sequence import Sequence


class WindowEntry(NamedTuple):
    """An entry of a block table that needs a block as its sequence is admitted."""

    sequence: Sequence
    index: int  # type: ignore[assignment]
    content: Hashable  # equal for the entries that siblings share
    writer: Sequence  # the sibling that will compute it


class SlidingWindows:
    """Takes blocks just ahead of each sequence's chunks, and frees them behind its window."""

    def __init__(self, limits: Limits, pool: BlockPool, prefix_cache: PrefixCache) -> None:
        self._block_size = limits.block_size
        self._token_budget = limits.max_num_batched_tokens
        self._num_groups = len(limits.group_windows)
        self._windows = [each for each in enumerate(limits.group_windows) if each[1]]
        self._pool = pool
        self._prefix_cache = prefix_cache

    def first_entries(
        self,
        sequence: Sequence,
        position: int,
        hashes: list[bytes],
        num_cached: int,
        writers: dict[bytes, Sequence],
    ) -> Iterator[WindowEntry]:
        """What a sequence needs in order to start at `position`, beside its cached blocks."""
        end = self._end(sequence, position)
        for group, window in self._windows:
            first = max(num_cached, first_in_window(position, window, self._block_size))
            for row in range(first, end):
                index = row * self._num_groups + group
                if row < len(hashes):
                    writer = writers.get(hashes[row], sequence)
                    yield WindowEntry(sequence, index, (hashes[row], group), writer)
                else:
                    yield WindowEntry(sequence, index, (sequence, group), sequence)

    def blocks_to_fill_window(self, sequence: Sequence, position: int) -> int:
        """At most how many more blocks than at `position` it holds in the rest of its prefill."""
        left = -(-len(sequence.tokens) // self._block_size) - self._end(sequence, position)
        size = self._block_size
        return sum(min(left, -(-max(0, w - position) // size) + 1) for _, w in self._windows)

    def allocate(self, entries: list[WindowEntry]) -> None:
        """Takes a block for each distinct content, and puts it in its entries.

        A block that one sibling reads and another computes goes into both tables now, although the
        writer may not reach it for many chunks.
        """
        blocks: dict[Hashable, int] = {}
        for entry in entries:
            if is_new := entry.content not in blocks:
                blocks[entry.content] = self._pool.allocate()
            for holder in (entry.sequence, entry.writer):
                if holder.block_table[entry.index] == NO_BLOCK:
                    holder.block_table[entry.index] = blocks[entry.content]
                    self._pool.share([blocks[entry.content]])
            if is_new:
                self._pool.free([blocks[entry.content]])

    def unfilled(self, sequence: Sequence) -> list[int]:
        """The entries of its table that need a block before its next chunk."""
        table = sequence.block_table
        position = sequence.num_computed_tokens
        start = position // self._block_size * self._num_groups
        end = min(len(table), self._end(sequence, position) * self._num_groups)
        return [index for index in range(start, end) if table[index] == NO_BLOCK]

    def slide(self, sequence: Sequence) -> None:
        """Frees the blocks behind the window. Call it before the sequence joins a step.

        The window is that of its last confirmed token at the latest, where a preempted sequence
        would go on. The blocks stay in the prefix cache: the steps that write them have been sent.
        """
        table = sequence.block_table
        stride = self._num_groups
        position = min(sequence.num_computed_tokens, sequence.num_confirmed_tokens - 1)
        for group, window in self._windows:
            end = start = first_in_window(position, window, self._block_size)
            while start and table[(start - 1) * stride + group] != NO_BLOCK:
                start -= 1
            if start < end:
                self._prefix_cache.publish_group(sequence, group, slice(start, end))
                for index in range(start * stride + group, end * stride, stride):
                    self._pool.free([table[index]])
                    table[index] = NO_BLOCK

    def _end(self, sequence: Sequence, position: int) -> int:
        """The number of blocks up to the end of the longest chunk that can start at `position`."""
        return -(-min(len(sequence.tokens), position + self._token_budget) // self._block_size)
