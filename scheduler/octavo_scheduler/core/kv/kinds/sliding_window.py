"""The blocks of a KV group with a sliding window."""

from collections.abc import Hashable, Iterator

from octavo_common.cache_specs import SlidingWindow
from octavo_common.integers import cdiv
from octavo_scheduler.core.kv.kinds.manager import GroupManager, Prefill, Start
from octavo_scheduler.core.request.block_table import NO_BLOCK
from octavo_scheduler.core.request.state import Sequence


class SlidingWindowManager(GroupManager):
    """Holds a sequence's blocks only from its window's start to the end of its next chunk."""

    keeps_all = False
    _spec: SlidingWindow

    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        """A hit needs only the window before its end, so the search runs backwards."""
        count = index = limit
        while index > self._first(count * self._block_size):
            index -= 1
            if hashes[index] + self._suffix not in self._pool.block_by_hash:
                count = index
        return count

    def blocks_needed(self, prefill: Prefill) -> int:
        """Counts the first chunks' blocks, and those that each window gains afterwards."""
        count = len({content for _, _, content in self._first_entries(prefill)})
        for start in prefill.starts:
            position = self._first_position(start, prefill)
            left = len(start.hashes) + 1 - self._end(start.sequence, position)
            count += min(left, cdiv(max(0, self._spec.window - position), self._block_size) + 1)
        return count

    def allocate(self, prefill: Prefill) -> None:
        """A block that one sibling computes and another reads goes into both lists now.

        The writer may not reach that block for many chunks.
        """
        entries = list(self._first_entries(prefill))
        for start in prefill.starts:
            blocks = self._blocks(start.sequence)
            blocks += [NO_BLOCK] * (len(start.hashes) + 1 - len(blocks))
        contents = dict.fromkeys(content for _, _, content in entries)
        new = {content: self._pool.allocate() for content in contents}
        for holders, index, content in entries:
            for blocks in map(self._blocks, holders):
                if blocks[index] == NO_BLOCK:
                    blocks[index] = new[content]
                    self._pool.share([new[content]])
        self._pool.free(new.values())

    def next_chunk(self, sequence: Sequence) -> range:
        position = sequence.num_computed
        return range(position // self._block_size, self._end(sequence, position))

    def release_behind(self, sequence: Sequence) -> None:
        """Keeps the window of the last confirmed token, where a preempted sequence would go on.

        The freed blocks go into the prefix cache. That is safe, because the steps that write them
        have been sent, and steps run in order.
        """
        blocks = self._blocks(sequence)
        end = start = self._first(min(sequence.num_computed, len(sequence.tokens) - 1))
        while start and blocks[start - 1] != NO_BLOCK:
            start -= 1
        if start < end:
            self.publish(sequence, start, end)
            self._pool.free(blocks[start:end])
            blocks[start:end] = [NO_BLOCK] * (end - start)

    def _first_entries(self, prefill: Prefill) -> Iterator[tuple[list[Sequence], int, Hashable]]:
        """Each uncached block that a first chunk touches: its holders, index and content."""
        for start in prefill.starts:
            sequence, hashes, hits, _ = start
            position = self._first_position(start, prefill)
            for index in range(
                max(len(hits), self._first(position)), self._end(sequence, position)
            ):
                if index == len(hashes):
                    yield [sequence], index, sequence
                else:
                    writer = sequence if prefill.is_swapped else prefill.writers[hashes[index]]
                    yield [sequence, writer], index, hashes[index]

    def _first_position(self, start: Start, prefill: Prefill) -> int:
        if prefill.is_swapped:
            return start.sequence.length - 1
        return start.num_skipped * self._block_size

    def _first(self, position: int) -> int:
        return self._spec.first_block(position, self._block_size)

    def _end(self, sequence: Sequence, position: int) -> int:
        """The index after the last block of the longest chunk that can start at `position`."""
        return cdiv(min(sequence.length, position + self._token_budget), self._block_size)
