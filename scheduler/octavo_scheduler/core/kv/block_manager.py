"""One worker's KV memory: which blocks each sequence holds, and which it shares.

One rule keeps sharing safe: the block of a sequence's last token is its own before it is written.
Any block before that holds the same tokens for all who share it.
"""

from dataclasses import dataclass
from itertools import takewhile

from octavo_scheduler.core.kv.block_pool import BlockPool
from octavo_scheduler.core.kv.prefix_cache import PrefixCache
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.sequence import Sequence


@dataclass(frozen=True)
class Claim:
    """What it would take to give blocks to some sequences that have none."""

    hits: list[list[int]]  # for each sequence, the blocks found in the prefix cache
    num_blocks: int  # to come out of the free ones
    num_awaited: int  # of those, the ones that another request is about to compute


class BlockManager:
    def __init__(self, limits: Limits) -> None:
        self._block_size = limits.block_size
        self.pool = BlockPool(limits.num_blocks)
        self.cache = PrefixCache(self.pool, limits.block_size, limits.prefix_caching)

    def claim(self, sequences: list[Sequence], max_cached_tokens: int) -> Claim:
        hits, missing, awaited = [], set[bytes](), set[bytes]()
        for sequence in sequences:
            hashes = self._shareable(sequence)
            usable = hashes[: max_cached_tokens // self._block_size]
            hits.append(found := self.cache.find(usable))
            missing.update(hashes[len(found) :])
            awaited.update(takewhile(self.cache.promised.__contains__, usable[len(found) :]))
        revived = {block for found in hits for block in found if not self.pool.references[block]}
        last_blocks = len(sequences)
        return Claim(hits, len(revived) + len(missing) + last_blocks, len(awaited))

    def blocks_for_next_tokens(self, sequences: list[Sequence]) -> int:
        return sum(len(sequence.tokens) % self._block_size == 0 for sequence in sequences)

    def allocate(self, sequences: list[Sequence], claim: Claim) -> None:
        """Blocks for all known tokens, not only a first chunk, so no prompt is stranded halfway.

        Siblings share what they have in common. They run in order, and the first computes it.
        """
        for found in claim.hits:
            self.pool.share(found)  # before any is taken, which might evict them
        taken: dict[bytes, int] = {}
        for sequence, found in zip(sequences, claim.hits, strict=True):
            hashes = self._shareable(sequence)[len(found) :]
            from_siblings = [taken[block_hash] for block_hash in hashes if block_hash in taken]
            self.pool.share(from_siblings)
            sequence.block_table.extend(found + from_siblings)
            sequence.num_published_blocks = len(found)
            sequence.num_computed_tokens = len(sequence.block_table) * self._block_size
            for block_hash in hashes[len(from_siblings) :]:
                taken[block_hash] = self.pool.take()
                sequence.block_table.append(taken[block_hash])
            sequence.block_table.append(self.pool.take())
            self.cache.promise(sequence)

    def blocks_to_grow(self, sequences: list[Sequence]) -> int:
        """How many free blocks `grow` would take."""
        count, copies = 0, dict[int, int]()
        for sequence in sequences:
            if not sequence.num_tokens_to_compute:
                continue
            last = sequence.block_table[-1]
            if len(sequence.tokens) > len(sequence.block_table) * self._block_size:
                count += 1
            elif self.pool.references[last] - copies.get(last, 0) > 1:  # the last holder keeps it
                copies[last] = copies.get(last, 0) + 1
                count += 1
        return count

    def grow(self, sequences: list[Sequence]) -> list[tuple[int, int]]:
        """Gives each sequence's last token a block of its own. Returns the (from, to) to copy."""
        copies = []
        for sequence in sequences:
            if not sequence.num_tokens_to_compute:
                continue
            table = sequence.block_table
            if len(sequence.tokens) > len(table) * self._block_size:
                table.append(self.pool.take())
            elif self.pool.references[shared := table[-1]] > 1:
                table[-1] = self.pool.take()
                self.pool.release([shared])
                copies.append((shared, table[-1]))
        return copies

    def fork(self, parent: Sequence) -> Sequence:
        self.pool.share(parent.block_table)
        return parent.copy()

    def release(self, sequence: Sequence) -> None:
        """Frees the blocks at once, even if a step in flight writes them: steps run in order."""
        self.cache.withdraw_promises(sequence)
        self.pool.release(reversed(sequence.block_table))  # so a prefix is evicted from its end
        sequence.forget_progress()

    def _shareable(self, sequence: Sequence) -> list[bytes]:
        count = (len(sequence.tokens) - 1) // self._block_size
        return sequence.block_hashes(self._block_size)[:count]
