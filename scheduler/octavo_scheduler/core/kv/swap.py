"""Preemption by swapping: blocks wait in the worker's host memory, and need no recomputing."""

from dataclasses import dataclass

from octavo_scheduler.core.kv.block_pool import NO_BLOCK, BlockPool
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.sequence import Sequence

Moves = list[tuple[int, int]]  # (from, to)


@dataclass(frozen=True)
class SwappedBlocks:
    """A preempted request's blocks in a swap space. One that its sequences share is there once."""

    space: "SwapSpace"
    tables: dict[Sequence, list[int]]

    def discard(self) -> None:
        self.space.pool.free({block for table in self.tables.values() for block in table})


class SwapSpace:
    """The pool of blocks in one worker's host memory."""

    def __init__(self, limits: Limits) -> None:
        self.pool = BlockPool(limits.num_swap_blocks)
        self._block_size = limits.block_size
        self._num_groups = len(limits.group_windows)

    def holds(self, swapped: SwappedBlocks | None) -> bool:
        return swapped is not None and swapped.space is self

    def swap_out(self, sequences: list[Sequence], moves: Moves) -> SwappedBlocks | None:
        """Adds to `moves` the copies that save all but each sequence's last token.

        Returns None if a sequence is still in its prefill, or there is no room.
        """
        if any(sequence.is_prefilling for sequence in sequences):
            return None
        tables = {
            s: s.block_table[
                : -(-(s.num_confirmed_tokens - 1) // self._block_size) * self._num_groups
            ]
            for s in sequences
        }
        blocks = dict.fromkeys(block for table in tables.values() for block in table)
        blocks.pop(NO_BLOCK, None)
        if not 0 < len(blocks) <= self.pool.num_free:
            return None
        on_host = {block: self.pool.allocate() for block in blocks}
        moves += on_host.items()
        on_host[NO_BLOCK] = NO_BLOCK
        return SwappedBlocks(self, {s: [on_host[b] for b in table] for s, table in tables.items()})

    def swap_in(self, swapped: SwappedBlocks, sequences: list[Sequence], moves: Moves) -> None:
        """Adds to `moves` the copies that fill the sequences' newly allocated blocks.

        Blocks that come from the prefix cache need no copy, and those that siblings share need one.
        """
        sources: dict[int, int] = {}
        for sequence in sequences:
            first = sequence.num_published_blocks * self._num_groups
            pairs = zip(
                sequence.block_table[first:], swapped.tables[sequence][first:], strict=False
            )
            for block, saved in pairs:
                if block != NO_BLOCK:
                    sources.setdefault(block, saved)
            sequence.skip_to(len(sequence.tokens) - 1)
        moves += [(saved, block) for block, saved in sources.items()]
