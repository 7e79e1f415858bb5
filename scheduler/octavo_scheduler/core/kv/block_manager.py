"""One worker's block tables: which blocks each sequence holds, and which it shares."""

from itertools import count, takewhile
from typing import NamedTuple

from octavo_scheduler.core.kv.block_pool import BlockPool
from octavo_scheduler.core.kv.prefix_cache import PrefixCache
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.sequence import Sequence


class Allocation(NamedTuple):
    """What it would take now to give blocks to a request's sequences, which have none."""

    hits: list[list[int]]  # for each sequence, its blocks in the prefix cache
    free_hits: set[int]  # those among them that no sequence holds
    num_blocks: int  # the free blocks that it would use up
    awaited: list[bytes]  # the hashes of those among them that another request has promised


class BlockManager:
    """Fills sequences' block tables from one worker's pool.

    One rule keeps sharing safe: before a sequence writes its last token, that token's block is its
    own (copy on write). Every earlier block holds the same tokens for all who share it.
    """

    def __init__(self, limits: Limits) -> None:
        self._block_size = limits.block_size
        self.pool = BlockPool(limits.num_blocks)
        self.prefix_cache = PrefixCache(self.pool, limits.block_size, limits.prefix_caching)
        self._sequence_ids = count()
        self.released: list[int] = []  # the ids of freed sequences, until a step tells the worker

    def plan_allocation(self, sequences: list[Sequence], max_cached_tokens: int) -> Allocation:
        """Looks the sequences up in the prefix cache, and changes nothing."""
        hits = []
        missing: set[bytes] = set()
        awaited: dict[bytes, None] = {}  # a set that keeps its order
        is_promised = self.prefix_cache.promised.__contains__
        for sequence in sequences:
            hashes = self._shareable_hashes(sequence)
            usable = hashes[: max_cached_tokens // self._block_size]
            hits.append(found := self.prefix_cache.find(usable))
            missing.update(hashes[len(found) :])
            awaited.update(dict.fromkeys(takewhile(is_promised, usable[len(found) :])))
        free_hits = {block for found in hits for block in found if not self.pool.ref_counts[block]}
        last_blocks = len(sequences)
        return Allocation(
            hits, free_hits, len(free_hits) + len(missing) + last_blocks, list(awaited)
        )

    def allocate(self, sequences: list[Sequence], allocation: Allocation) -> None:
        """Gives the sequences blocks for all their tokens, so that no prefill is left half done.

        Siblings share the blocks that they have in common. They run in order, so the first
        computes those blocks before the others read them.
        """
        for found in allocation.hits:
            self.pool.share(found)  # before any block is allocated, which might evict them
        allocated: dict[bytes, int] = {}
        for sequence, found in zip(sequences, allocation.hits, strict=True):
            hashes = self._shareable_hashes(sequence)[len(found) :]
            from_siblings = [allocated[each] for each in takewhile(allocated.__contains__, hashes)]
            self.pool.share(from_siblings)
            hashes = hashes[len(from_siblings) :]
            own = [self.pool.allocate() for _ in range(len(hashes) + 1)]
            if sequence is not sequences[-1]:
                allocated.update(zip(hashes, own, strict=False))
            sequence.id = self._next_id()
            sequence.block_table.extend(found + from_siblings + own)
            sequence.num_published_blocks = len(found)
            sequence.skip_to((len(found) + len(from_siblings)) * self._block_size)
            self.prefix_cache.promise(sequence)

    def blocks_for_next_tokens(self, sequences: list[Sequence]) -> int:
        """How many of the sequences will need a new block for the token after their last."""
        return sum(len(sequence.tokens) % self._block_size == 0 for sequence in sequences)

    def blocks_to_grow(self, sequences: list[Sequence]) -> int:
        """How many free blocks `grow` would take."""
        needed = 0
        copies: dict[int, int] = {}  # of each shared block; its last holder needs none
        for sequence in sequences:
            if not sequence.num_tokens_to_compute:
                continue
            last = sequence.block_table[-1]
            if len(sequence.tokens) > len(sequence.block_table) * self._block_size:
                needed += 1
            elif self.pool.ref_counts[last] - copies.get(last, 0) > 1:
                copies[last] = copies.get(last, 0) + 1
                needed += 1
        return needed

    def grow(self, sequences: list[Sequence]) -> list[tuple[int, int]]:
        """Gives each sequence's last token a block of its own. Returns the (from, to) to copy."""
        copies = []
        for sequence in sequences:
            if not sequence.num_tokens_to_compute:
                continue
            table = sequence.block_table
            if len(sequence.tokens) > len(table) * self._block_size:
                table.append(self.pool.allocate())
            elif self.pool.ref_counts[shared := table[-1]] > 1:
                table[-1] = self.pool.allocate()
                self.pool.free([shared])
                copies.append((shared, table[-1]))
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
        num_blocks = -(-sequence.num_computed_tokens // self._block_size)
        self.pool.free(reversed(sequence.block_table[num_blocks:]))
        del sequence.block_table[num_blocks:]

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
