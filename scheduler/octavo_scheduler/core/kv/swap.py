"""Preemption by swapping: blocks wait in the worker's host memory, and need no recomputing."""

from dataclasses import dataclass

from octavo_scheduler.core.kv.block_pool import BlockPool
from octavo_scheduler.core.sequence import Sequence

Moves = list[tuple[int, int]]  # (from, to)


@dataclass(frozen=True)
class Swapped:
    """Where a preempted request's blocks are. A block that its sequences share is there once."""

    space: "SwapSpace"
    tables: list[list[int]]  # one for each sequence

    def discard(self) -> None:
        self.space.pool.release({block for table in self.tables for block in table})


class SwapSpace:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.pool, self._block_size = BlockPool(num_blocks), block_size

    def swap_out(self, sequences: list[Sequence], moves: Moves) -> Swapped | None:
        """Saves all but each last token. None if they are not all computed, or there is no room."""
        if any(s.num_computed_tokens < len(s.tokens) - 1 for s in sequences):
            return None
        tables = [
            s.block_table[: -(-(s.num_confirmed_tokens - 1) // self._block_size)] for s in sequences
        ]
        blocks = dict.fromkeys(block for table in tables for block in table)
        if not 0 < len(blocks) <= self.pool.num_free:
            return None
        on_host = {block: self.pool.take() for block in blocks}
        moves += on_host.items()
        return Swapped(self, [[on_host[block] for block in table] for table in tables])

    def swap_in(self, swapped: Swapped, sequences: list[Sequence], moves: Moves) -> None:
        """Fills newly allocated blocks, but for those that the cache or a sibling supplies."""
        for sequence, table in zip(sequences, swapped.tables, strict=True):
            first = sequence.num_computed_tokens // self._block_size
            moves += zip(table[first:], sequence.block_table[first:], strict=False)
            sequence.num_computed_tokens = len(sequence.tokens) - 1
