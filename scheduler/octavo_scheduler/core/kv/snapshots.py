"""Snapshots of recurrent states, which let a hybrid model use the prefix cache."""

from collections import OrderedDict

from octavo_common.integers import cdiv
from octavo_scheduler.core.kv.block_pool import BlockPool
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.request.recurrent_state import RecurrentState
from octavo_scheduler.core.request.state import Sequence

_GENERATION_PROMPT = 8  # a prompt's last tokens, which a template may rewrite at the next turn
_INTERVAL_SIZES = 4  # the keys and values between two coarse snapshots, in sizes of a snapshot
_LEAST_PARTING = 3  # blocks beyond a hit. A nearer parting is not worth a snapshot
_MOST_PARTINGS = 1024  # that are remembered
_SUFFIX = b"state"


class Snapshots:
    """Decides at which block boundaries a state is copied, and keeps the copies in the pool.

    A snapshot is as large as a thousand tokens' keys and values or more, so only these get one:

    - the last boundary before the generation prompt, where a conversation's next turn goes on;
    - the answer's latest boundary, whose snapshot replaces the one before;
    - a boundary where two prompts were seen to part, such as the end of a system prompt;
    - a boundary at each coarse interval, which bounds what any other hit computes again.

    A snapshot is a free bundle with a hash. It is published once its step is planned, which is safe
    because steps run in order. Snapshots fill at most half of the pool.
    """

    def __init__(self, pool: BlockPool, limits: Limits) -> None:
        self._pool = pool
        self._block_size = limits.block_size
        self._size = limits.state_blocks
        self._most = limits.num_blocks // 2 // self._size if limits.prefix_caching else 0
        self._interval = _INTERVAL_SIZES * cdiv(self._size, len(limits.kv_groups))
        self._partings: OrderedDict[bytes, None] = OrderedDict()
        self._pinned: list[int] = []  # the snapshots that the step being planned reads or writes

    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        while limit and hashes[limit - 1] + _SUFFIX not in self._pool.block_by_hash:
            limit -= 1
        return limit

    def note_parting(self, hashes: list[bytes], num_hits: int, num_shared: int) -> None:
        """Hears that a prompt shares more blocks with an earlier one than a snapshot covers."""
        if num_shared - num_hits >= _LEAST_PARTING:
            self._partings[hashes[num_shared - 1]] = None
            if len(self._partings) > _MOST_PARTINGS:
                self._partings.popitem(last=False)

    def pin(self, block_hash: bytes) -> tuple[bytes, int]:
        """A snapshot's key and bundle. The snapshot is safe from eviction until `unpin_all`."""
        bundle = self._pool.block_by_hash[key := block_hash + _SUFFIX]
        self._pool.share([bundle])
        self._pinned.append(bundle)
        return key, bundle

    def claim(self, bundle: int) -> int:
        """Takes a snapshot that is pinned once out of the cache, to be a sequence's own state."""
        self._pinned.remove(bundle)
        self._pool.clear_hash(bundle)
        return bundle

    def unpin_all(self) -> None:
        self._pool.free(self._pinned)
        self._pinned.clear()

    def refresh(self, state: RecurrentState) -> None:
        """Makes a state's snapshots as recently used as its sequence's blocks, which they need."""
        for key in (*state.snapshots, state.latest):
            if (bundle := self._pool.block_by_hash.get(key)) is not None:
                self._pool.share([bundle])
                self._pool.free([bundle])

    def take(
        self, sequence: Sequence, state: RecurrentState, start: int, end: int
    ) -> list[tuple[int, int]]:
        """The position and bundle of each snapshot to write, from `start` to `end`."""
        size = self._block_size
        first = max(cdiv(start, size), state.num_passed + 1)
        last = min(end, len(sequence.tokens)) // size
        if first > last or not self._most:
            return []
        state.num_passed = last
        hashes = sequence.block_hashes(size)
        of_prompt = (len(sequence.request.prompt) - _GENERATION_PROMPT) // size
        taken = []
        for count in range(first, last + 1):
            block_hash = hashes[count - 1]
            stays = (
                count == of_prompt or count % self._interval == 0 or block_hash in self._partings
            )
            key = block_hash + _SUFFIX
            if not (stays or of_prompt < count == last) or key in self._pool.block_by_hash:
                continue
            if (bundle := self._allocate(state.latest)) is None:
                break
            self._pool.set_hashes([bundle], [key])
            self._pinned.append(bundle)
            taken.append((count * size, bundle))
            state.snapshots += (key,) * stays
            state.latest = b"" if stays else key
        return taken

    def _allocate(self, replaced: bytes) -> int | None:
        """A bundle for a new snapshot, if there is room. It evicts the `replaced` one first."""
        pool = self._pool
        bundle = pool.block_by_hash.get(replaced)
        if bundle not in pool.evictable_bundles:
            if len(pool.evictable_bundles) + len(self._pinned) < self._most:
                return pool.allocate_bundle(self._size) if pool.num_free >= self._size else None
            bundle = next(iter(pool.evictable_bundles), None)
        if bundle is not None:
            pool.share([bundle])
            pool.clear_hash(bundle)
        return bundle
