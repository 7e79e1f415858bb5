"""Finds the blocks that hold a prefix already."""

from collections.abc import Iterable
from itertools import islice, takewhile

from octavo_common.cache_specs import SlidingWindow
from octavo_scheduler.core.kv.block_pool import NO_BLOCK, BlockPool
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.sequence import Sequence


class PrefixCache:
    """Looks full blocks up by their hashes, and tracks those that are about to be computed.

    An admitted sequence promises the blocks that it will compute, and publishes each once its step
    has run. Other requests wait for promised blocks, so a burst computes its common prefix once.
    A prefix is cached if each KV group has the blocks that the token after it attends to.
    """

    def __init__(self, pool: BlockPool, limits: Limits) -> None:
        self._pool = pool
        self._block_size = limits.block_size
        self._windows = limits.group_windows
        self._enabled = limits.prefix_caching
        self.promised: dict[bytes, Sequence] = {}

    def find(self, hashes: list[bytes]) -> list[int]:
        """The block table of the longest cached prefix."""
        count = self._num_cached(hashes)
        stride = len(self._windows)
        table = [NO_BLOCK] * (count * stride)
        for group, window in enumerate(self._windows):
            first = first_in_window(count * self._block_size, window, self._block_size)
            keys = _keys(hashes[first:count], group)
            table[first * stride + group :: stride] = map(
                self._pool.block_by_hash.__getitem__, keys
            )
        return table

    def num_reusable_tokens(self, sequence: Sequence) -> int:
        """The length of the sequence's longest prefix that is cached or promised."""
        hashes = sequence.block_hashes(self._block_size)
        count = self._num_cached(hashes)
        while count < len(hashes) and hashes[count] in self.promised:
            count += 1
        return count * self._block_size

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
        for group in range(len(self._windows)):
            self.publish_group(sequence, group, new)
        if self.promised:
            for block_hash in sequence.block_hashes(self._block_size)[new]:
                self.promised.pop(block_hash, None)
        sequence.num_published_blocks = new.stop

    def publish_group(self, sequence: Sequence, group: int, blocks: slice) -> None:
        """Caches what the sequence holds of one KV group, in a range of its blocks of positions."""
        if self._enabled:
            stride = len(self._windows)
            own = sequence.block_table[
                blocks.start * stride + group : blocks.stop * stride : stride
            ]
            self._pool.set_hashes(
                own, _keys(sequence.block_hashes(self._block_size)[blocks], group)
            )

    def _num_cached(self, hashes: list[bytes]) -> int:
        is_cached = self._pool.block_by_hash.__contains__
        count = len(hashes)
        for group, window in enumerate(self._windows):
            if not window:
                count = len(list(takewhile(is_cached, _keys(islice(hashes, count), group))))
        size = self._block_size
        windows = [(_suffix(group), w) for group, w in enumerate(self._windows) if w]
        # Looks back from the end. At a gap within a window, the prefix is cut to end before it.
        row = count - 1
        while windows and row >= 0:
            needed = [each for each, w in windows if row >= first_in_window(count * size, w, size)]
            if not needed:
                break
            if not all(is_cached(hashes[row] + suffix) for suffix in needed):
                count = row
            row -= 1
        return count

    def _unpublished(self, sequence: Sequence) -> list[bytes]:
        if not self._enabled:
            return []
        return sequence.block_hashes(self._block_size)[sequence.num_published_blocks :]


def first_in_window(position: int, window: int, block_size: int) -> int:
    return SlidingWindow(window).first_block(position, block_size) if window else 0


def _keys(hashes: Iterable[bytes], group: int) -> Iterable[bytes]:
    """What one KV group's blocks are cached under."""
    suffix = _suffix(group)
    return (each + suffix for each in hashes) if suffix else hashes


def _suffix(group: int) -> bytes:
    """Nothing for the first group, so that a model with only one makes no keys."""
    return bytes([group]) if group else b""
