"""Finds the blocks that already hold a prefix."""

from octavo_scheduler.core.kv.kinds.manager import GroupManager
from octavo_scheduler.core.kv.snapshots import Snapshots
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.request.block_table import BlockTable
from octavo_scheduler.core.request.state import Sequence


class PrefixCache:
    """Looks full blocks up by their hashes, and tracks the blocks that are about to be computed.

    An admitted sequence promises the blocks that it will compute, and publishes each block once its
    step has run. Other requests wait for promised blocks, so a burst computes its prefix once.
    """

    def __init__(
        self, groups: list[GroupManager], snapshots: Snapshots | None, limits: Limits
    ) -> None:
        self._snapshots = snapshots
        self._groups = groups
        self._block_size = limits.block_size
        self._enabled = limits.prefix_caching
        self.promised: dict[bytes, Sequence] = {}

    def find(self, hashes: list[bytes], limit: int) -> tuple[BlockTable, list[bytes]]:
        """The blocks of the longest cached prefix, and the promised hashes that would lengthen it.

        Together they have at most `limit` indexes.
        """
        limit = min(limit, len(hashes))
        count, num_shared = self._reach(hashes, limit)
        if self._snapshots:
            self._snapshots.note_parting(hashes, count, num_shared)
        hits = BlockTable([group.cached_blocks(hashes, count) for group in self._groups])
        return hits, [each for each in hashes[count:num_shared] if each in self.promised]

    def num_reusable_tokens(self, sequence: Sequence) -> int:
        """The length of the sequence's longest prefix that is cached or promised."""
        hashes = sequence.block_hashes(self._block_size)
        count, num_shared = self._reach(hashes, len(hashes))
        is_promised = num_shared > count and hashes[num_shared - 1] in self.promised
        return (num_shared if is_promised else count) * self._block_size

    def promise(self, sequence: Sequence) -> None:
        for block_hash in self._unpublished(sequence):
            self.promised.setdefault(block_hash, sequence)

    def withdraw_promises(self, sequence: Sequence) -> None:
        for block_hash in self._unpublished(sequence) if self.promised else ():
            if self.promised.get(block_hash) is sequence:
                del self.promised[block_hash]

    def publish(self, sequence: Sequence, num_written: int) -> None:
        """Caches the full blocks among the sequence's first `num_written` tokens.

        Their step must have run, because a block that is only planned may never be written.
        """
        start, end = sequence.num_published, num_written // self._block_size
        if start < end and self._enabled:
            for group in self._groups:
                group.publish(sequence, start, end)
            for block_hash in sequence.hashes[start:end] if self.promised else ():
                self.promised.pop(block_hash, None)
            sequence.num_published = end

    def _reach(self, hashes: list[bytes], limit: int) -> tuple[int, int]:
        """The blocks that can be skipped, and those whose keys are cached or promised."""
        count = num_shared = self._longest_hit(hashes, limit)
        while num_shared < limit and hashes[num_shared] in self.promised:
            num_shared += 1
        while self._snapshots and count != (fewer := self._snapshots.longest_hit(hashes, count)):
            count = self._longest_hit(hashes, fewer)
        return count, num_shared

    def _longest_hit(self, hashes: list[bytes], count: int) -> int:
        """The most blocks that every group can skip.

        A shorter hit may be no hit for a group that drops blocks, so such groups are asked again.
        """
        groups = self._groups
        while groups:
            limit = count
            for group in groups:
                count = group.longest_hit(hashes, count)
            groups = [group for group in groups if not group.keeps_all] if count < limit else []
        return count

    def _unpublished(self, sequence: Sequence) -> list[bytes]:
        if not self._enabled:
            return []
        return sequence.block_hashes(self._block_size)[sequence.num_published :]
