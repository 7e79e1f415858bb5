"""Finds the blocks that hold a prefix already."""

from itertools import takewhile

from octavo_scheduler.core.kv.block_pool import BlockPool
from octavo_scheduler.core.sequence import Sequence


class PrefixCache:
    """Looks full blocks up by their hashes, and tracks those that are about to be computed.

    An admitted sequence promises the blocks that it will compute, and publishes each once its step
    has run. Other requests wait for promised blocks, so a burst computes its common prefix once.
    """

    def __init__(self, pool: BlockPool, block_size: int, enabled: bool) -> None:
        self._pool = pool
        self._block_size = block_size
        self._enabled = enabled
        self.promised: dict[bytes, Sequence] = {}

    def find(self, hashes: list[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        cached = self._pool.block_by_hash
        return [cached[block_hash] for block_hash in takewhile(cached.__contains__, hashes)]

    def num_reusable_tokens(self, sequence: Sequence) -> int:
        """The length of the sequence's longest prefix that is cached or promised."""
        count = 0
        for block_hash in sequence.block_hashes(self._block_size):
            if block_hash not in self._pool.block_by_hash and block_hash not in self.promised:
                break
            count += self._block_size
        return count

    def promise(self, sequence: Sequence) -> None:
        for block_hash in self._unpublished(sequence):
            self.promised.setdefault(block_hash, sequence)

    def withdraw_promises(self, sequence: Sequence) -> None:
        for block_hash in self._unpublished(sequence):
            if self.promised.get(block_hash) is sequence:
                del self.promised[block_hash]

    def publish(self, sequence: Sequence, num_written: int) -> None:
        """Caches the full blocks among the sequence's first `num_written` tokens.

        Call it only once their step has run: a block that is merely planned may never be written.
        """
        new = slice(sequence.num_published_blocks, num_written // self._block_size)
        if new.start >= new.stop or not self._enabled:
            return
        hashes = sequence.block_hashes(self._block_size)[new]
        self._pool.set_hashes(sequence.block_table[new], hashes)
        if self.promised:
            for block_hash in hashes:
                self.promised.pop(block_hash, None)
        sequence.num_published_blocks = new.stop

    def _unpublished(self, sequence: Sequence) -> list[bytes]:
        if not self._enabled:
            return []
        return sequence.block_hashes(self._block_size)[sequence.num_published_blocks :]
