"""Preemption by swapping: blocks wait in the worker's host memory, and need no recomputing."""

from dataclasses import dataclass

from octavo_scheduler.core.kv.block_pool import BlockPool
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

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.pool = BlockPool(num_blocks)
        self._block_size = block_size

    def swap_out(self, sequences: list[Sequence], moves: Moves) -> SwappedBlocks | None:
        """Adds to `moves` the copies that save all but each sequence's last token.

        Returns None if a sequence is still in its prefill, or there is no room.
        """
        if any(sequence.is_prefilling for sequence in sequences):
            return None
        tables = {
            s: s.block_table[: -(-(s.num_confirmed_tokens - 1) // self._block_size)]
            for s in sequences
        }
        blocks = dict.fromkeys(block for table in tables.values() for block in table)
        if not 0 < len(blocks) <= self.pool.num_free:
            return None
        on_host = {block: self.pool.allocate() for block in blocks}
        moves += on_host.items()
        return SwappedBlocks(self, {s: [on_host[b] for b in table] for s, table in tables.items()})

    def swap_in(self, swapped: SwappedBlocks, sequences: list[Sequence], moves: Moves) -> None:
        """Adds to `moves` the copies that fill the sequences' newly allocated blocks.

        Blocks that come from the prefix cache or from a sibling need no copy.
        """
        for sequence in sequences:
            first = sequence.num_computed_tokens // self._block_size
            saved = swapped.tables[sequence]
            moves += zip(saved[first:], sequence.block_table[first:], strict=False)
            sequence.skip_to(len(sequence.tokens) - 1)
