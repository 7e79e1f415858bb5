"""The blocks of a KV group with full attention."""

from itertools import islice, takewhile

from octavo_scheduler.core.kv.kinds.manager import GroupManager, Prefill
from octavo_scheduler.core.request.state import Sequence


class FullAttentionManager(GroupManager):
    """Takes blocks for all of a sequence's tokens at admission, and keeps them to the end.

    Two half-computed prompts therefore cannot keep preempting each other.
    """

    keeps_all = True

    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        is_cached = self._pool.block_by_hash.__contains__
        return len(list(takewhile(is_cached, self._keys(islice(hashes, limit)))))

    def blocks_needed(self, prefill: Prefill) -> int:
        return len(prefill.writers) - len(prefill.awaited) + len(prefill.starts)

    def allocate(self, prefill: Prefill) -> None:
        """Siblings share their common blocks. They run in order, so the writer comes first."""
        for sequence, hashes, _, num_skipped in prefill.starts:
            blocks = self._blocks(sequence)
            if len(blocks) < num_skipped:
                writer = prefill.writers[hashes[num_skipped - 1]]
                shared = self._blocks(writer)[len(blocks) : num_skipped]
                self._pool.share(shared)
                blocks += shared
            blocks += [self._pool.allocate() for _ in range(num_skipped, len(hashes) + 1)]

    def next_chunk(self, sequence: Sequence) -> range:
        end = len(self._blocks(sequence))
        return range(end - 1, end)
