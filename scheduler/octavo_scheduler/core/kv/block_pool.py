"""A pool of KV blocks with reference counts."""

from collections import OrderedDict
from collections.abc import Iterable

from octavo_scheduler.core.request.block_table import NO_BLOCK

Moves = list[tuple[int, int]]  # (from, to)


class BlockPool:
    """Hands out block ids, and takes them back when their last holder lets go.

    A free block that has a hash stays in the prefix cache until no other block is free. Every
    method ignores `NO_BLOCK`.

    A bundle is several blocks that are shared, freed and evicted as one. Its first block's id
    stands for the whole bundle.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.ref_counts = [0] * num_blocks
        self.block_by_hash: dict[bytes, int] = {}
        self._hashes: list[bytes | None] = [None] * num_blocks
        # A stack, so that a light load stays within memory that the worker has already touched.
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.bundles: dict[int, list[int]] = {}
        self.evictable_bundles: OrderedDict[int, None] = OrderedDict()  # in the same order
        self._num_bundled_free = 0  # the blocks of those bundles, after their first

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable) + self._num_bundled_free

    @property
    def num_used(self) -> int:
        return self.num_blocks - self.num_free

    def allocate(self) -> int:
        """Takes a free block, for one holder."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            self.clear_hash(block)
            if block in self.bundles:
                self._note_evictable_bundle(block, -1)
                self._empty += self.bundles.pop(block)[:0:-1]
        self.ref_counts[block] = 1
        return block

    def allocate_bundle(self, size: int) -> int:
        blocks = [self.allocate() for _ in range(size)]
        for block in blocks[1:]:
            self.ref_counts[block] = 0
        self.bundles[blocks[0]] = blocks
        return blocks[0]

    def share(self, blocks: Iterable[int]) -> None:
        """Adds a holder to each block, which may be a free one of the prefix cache."""
        for block in blocks:
            if block == NO_BLOCK:
                continue
            if not self.ref_counts[block]:
                del self._evictable[block]
                if block in self.bundles:
                    self._note_evictable_bundle(block, -1)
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
                if block in self.bundles:
                    self._note_evictable_bundle(block, 1)
            elif block in self.bundles:
                self._empty += reversed(self.bundles.pop(block))
            else:
                self._empty.append(block)

    def set_hashes(self, blocks: Iterable[int], hashes: Iterable[bytes]) -> None:
        """Puts blocks in the prefix cache, except those whose hash is there already."""
        for block, block_hash in zip(blocks, hashes, strict=True):
            if block != NO_BLOCK and self.block_by_hash.setdefault(block_hash, block) == block:
                self._hashes[block] = block_hash

    def clear_hash(self, block: int) -> None:
        """Takes a block that is not free out of the prefix cache."""
        del self.block_by_hash[self._hashes[block]]  # type: ignore[arg-type]
        self._hashes[block] = None

    def _note_evictable_bundle(self, bundle: int, sign: int) -> None:
        self._num_bundled_free += sign * (len(self.bundles[bundle]) - 1)
        if sign > 0:
            self.evictable_bundles[bundle] = None
        else:
            del self.evictable_bundles[bundle]
