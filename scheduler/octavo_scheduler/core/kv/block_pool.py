"""A pool of KV blocks with reference counts."""

from collections import OrderedDict
from collections.abc import Iterable

from octavo_scheduler.core.request.block_table import NO_BLOCK


class BlockPool:
    """Hands out block ids, and takes them back when their last holder lets go.

    A free block that has a hash stays in the prefix cache until no other block is free. Every
    method ignores `NO_BLOCK`.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.ref_counts = [0] * num_blocks
        self.block_by_hash: dict[bytes, int] = {}
        self._hashes: list[bytes | None] = [None] * num_blocks
        # A stack, so that a light load stays within memory that the worker has already touched.
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def num_used(self) -> int:
        return self.num_blocks - self.num_free

    def allocate(self) -> int:
        """Takes a free block, for one holder."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self.block_by_hash[self._hashes[block]]  # type: ignore[arg-type]
            self._hashes[block] = None
        self.ref_counts[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        """Adds a holder to each block, which may be a free one of the prefix cache."""
        for block in blocks:
            if block == NO_BLOCK:
                continue
            if not self.ref_counts[block]:
                del self._evictable[block]
            self.ref_counts[block] += 1

    def free(self, blocks: Iterable[int]) -> None:
        """Removes a holder from each block."""
        for block in blocks:
            if block == NO_BLOCK:
                continue
            self.ref_counts[block] -= 1
            if self.ref_counts[block]:
                continue
            if self._hashes[block]:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def set_hashes(self, blocks: Iterable[int], hashes: Iterable[bytes]) -> None:
        """Puts blocks in the prefix cache, except those whose hash is there already."""
        for block, block_hash in zip(blocks, hashes, strict=True):
            if block != NO_BLOCK and self.block_by_hash.setdefault(block_hash, block) == block:
                self._hashes[block] = block_hash
