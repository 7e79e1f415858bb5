"""Finds blocks that hold a prefix already, by naming each full block after its chained hash."""

from itertools import takewhile

from octavo_scheduler.core.kv.block_pool import BlockPool
from octavo_scheduler.core.sequence import Sequence


class PrefixCache:
    def __init__(self, pool: BlockPool, block_size: int, enabled: bool) -> None:
        self._pool, self._block_size, self._enabled = pool, block_size, enabled
        # Blocks that a running sequence is going to compute. Others wait for them, so that a
        # burst computes its common prefix once.
        self.promised: dict[bytes, Sequence] = {}

    def find(self, hashes: list[bytes]) -> list[int]:
        """The blocks of the longest prefix that is here."""
        named = self._pool.named
        return [named[block_hash] for block_hash in takewhile(named.__contains__, hashes)]

    def known(self, sequence: Sequence) -> int:
        """How many of its first tokens are here, or soon will be."""
        hashes, named = sequence.block_hashes(self._block_size), self._pool.named
        found = takewhile(lambda each: each in named or each in self.promised, hashes)
        return len(list(found)) * self._block_size

    def promise(self, sequence: Sequence) -> None:
        for block_hash in self._unpublished(sequence):
            self.promised.setdefault(block_hash, sequence)

    def withdraw_promises(self, sequence: Sequence) -> None:
        for block_hash in self._unpublished(sequence):
            if self.promised.get(block_hash) is sequence:
                del self.promised[block_hash]

    def publish(self, sequence: Sequence, num_written: int) -> None:
        """Call it only once a step has run: a block merely planned may never be written."""
        first, end = sequence.num_published_blocks, num_written // self._block_size
        if first >= end:
            return
        for index, block_hash in enumerate(self._unpublished(sequence)[: end - first], first):
            self._pool.name(sequence.block_table[index], block_hash)
            self.promised.pop(block_hash, None)
        sequence.num_published_blocks = end

    def _unpublished(self, sequence: Sequence) -> list[bytes]:
        if not self._enabled:
            return []
        return sequence.block_hashes(self._block_size)[sequence.num_published_blocks :]
