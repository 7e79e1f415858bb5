"""One worker's blocks: which blocks each sequence holds, and which it shares."""

from itertools import chain, takewhile
from typing import NamedTuple

from octavo_scheduler.core.kv.block_pool import BlockPool, Moves
from octavo_scheduler.core.kv.kinds import MANAGERS
from octavo_scheduler.core.kv.kinds.manager import Entry, Prefill, Start
from octavo_scheduler.core.kv.prefix_cache import PrefixCache
from octavo_scheduler.core.kv.states import StateManager
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.request.block_table import NO_BLOCK, BlockTable
from octavo_scheduler.core.request.state import RequestState, Sequence


class Allocation(NamedTuple):
    """What it would take now to give blocks to a request that has none."""

    prefill: Prefill
    free_hits: set[int]  # its cached blocks that no sequence holds
    num_blocks: int  # the free blocks that it needs, once its awaited blocks are computed


class Growth(NamedTuple):
    """What some sequences need before their next chunks."""

    entries: list[Entry]  # that each need a new block
    copying: list[Sequence]  # that each need a copy of a shared recurrent state
    num_blocks: int


class BlockManager:
    """Fills block tables from one worker's pool, by asking each KV group's manager in turn.

    One rule keeps sharing safe: a sequence gets its own copy of a block before writing its last
    token there. Every earlier block holds the same tokens for all of its holders.
    """

    def __init__(self, limits: Limits) -> None:
        self._block_size = limits.block_size
        self.pool = BlockPool(limits.num_blocks)
        self._groups = [
            MANAGERS[type(spec)](index, self.pool, limits)
            for index, spec in enumerate(limits.kv_groups)
        ]
        self._releasing = [group for group in self._groups if not group.keeps_all]
        self.states = states = StateManager(self.pool, limits) if limits.state_blocks else None
        self._state_blocks = limits.state_blocks
        self.prefix_cache = PrefixCache(self._groups, states.snapshots if states else None, limits)

    @property
    def num_free_indexes(self) -> int:
        """How many times `try_extend` would succeed."""
        return self.pool.num_free // len(self._groups)

    def plan_allocation(self, request: RequestState, is_swapped: bool) -> Allocation:
        """Looks the request up in the prefix cache, and changes no block."""
        size = self._block_size
        all_hashes = [s.block_hashes(size)[: (s.length - 1) // size] for s in request.sequences]
        max_hits = self._max_hits(request, all_hashes, is_swapped)
        starts = []
        writers: dict[bytes, Sequence] = {}
        awaited: dict[bytes, None] = {}  # a set that keeps its order
        for sequence, hashes in zip(request.sequences, all_hashes, strict=True):
            hits, promised = self.prefix_cache.find(hashes, max_hits)
            awaited.update(dict.fromkeys(promised))
            skipped = len(hits) + len(list(takewhile(writers.__contains__, hashes[len(hits) :])))
            writers.update(dict.fromkeys(hashes[skipped:], sequence))
            starts.append(Start(sequence, hashes, hits, skipped))
        prefill = Prefill(starts, writers, list(awaited), is_swapped)
        found = chain(*(blocks for start in starts for blocks in start.hits.groups))
        free_hits = {block for block in found if not self.pool.ref_counts[block]} - {NO_BLOCK}
        needed = sum([group.blocks_needed(prefill) for group in self._groups])
        needed += self._state_blocks * request.num_seq_slots
        return Allocation(prefill, free_hits, needed + len(free_hits))

    def allocate(self, prefill: Prefill, copies: Moves) -> None:
        """Carries out a plan. The pool must not have changed since `plan_allocation` made it."""
        for sequence, _, hits, num_skipped in prefill.starts:
            self.pool.share(hits.entries())  # before any allocation, which might evict the hits
            sequence.block_table = BlockTable([blocks[:] for blocks in hits.groups])
            sequence.num_published = len(hits)
            sequence.num_computed = num_skipped * self._block_size
            self.prefix_cache.promise(sequence)
        snapshot = self.states.pin_hit(prefill) if self.states else None
        for group in self._groups:
            group.allocate(prefill)
        if self.states:
            self.states.allocate(prefill, snapshot, copies)

    def capacity(self, sequence: Sequence) -> int:
        """The positions that the sequence's table covers."""
        return len(sequence.block_table) * self._block_size

    def blocks_for_next_tokens(self, sequences: list[Sequence]) -> int:
        """How many blocks the sequences will need for the tokens that they sample next."""
        return len(self._groups) * sum(s.length % self._block_size == 0 for s in sequences)

    def plan_growth(self, sequences: list[Sequence]) -> Growth:
        """The caller must pass the result to `grow`, or else free the sequences."""
        entries = [entry for group in self._groups for entry in group.plan_growth(sequences)]
        copying = self.states.plan_growth(sequences) if self.states else []
        return Growth(entries, copying, len(entries) + len(copying) * self._state_blocks)

    def grow(self, growth: Growth, copies: Moves) -> None:
        """Gives each entry a new block. Replacing a shared block adds (from, to) to `copies`."""
        if self.states:
            for sequence in growth.copying:
                self.states.copy(sequence, copies)
        for blocks, index in growth.entries:
            shared, blocks[index] = blocks[index], self.pool.allocate()
            if shared != NO_BLOCK:
                self.pool.free([shared])
                copies.append((shared, blocks[index]))

    def try_extend(self, sequence: Sequence) -> bool:
        """Makes room for one more computed token, and returns False if the pool has none."""
        groups = sequence.block_table.groups
        if sequence.num_computed == len(groups[0]) * self._block_size:
            if self.pool.num_free < len(groups):
                return False
            for blocks in groups:
                blocks.append(self.pool.allocate())
        return True

    def try_advance(self, sequence: Sequence) -> bool:
        """As `try_extend`, for a sequence that is not yet in the step, and so can free blocks."""
        for group in self._releasing:
            group.release_behind(sequence)
        return self.try_extend(sequence)

    def fork(self, parent: Sequence) -> BlockTable:
        if self.states:
            self.states.fork(parent)
        return BlockTable([group.fork(parent) for group in self._groups])

    def roll_back(self, sequence: Sequence) -> None:
        for group in self._groups:
            group.roll_back(sequence)

    def free(self, sequence: Sequence) -> None:
        """Frees the blocks at once, even if a step in flight writes them: steps run in order."""
        self.prefix_cache.withdraw_promises(sequence)
        if self.states:
            self.states.free(sequence)
        self.pool.free(reversed(sequence.block_table.entries()))  # a prefix is evicted from its end

    def _max_hits(
        self, request: RequestState, all_hashes: list[list[bytes]], is_swapped: bool
    ) -> int:
        """The most blocks that each of the request's sequences may take from the prefix cache."""
        max_hits = request.max_cached_tokens // self._block_size
        if not (self._releasing or self.states):
            return max_hits
        if is_swapped:
            return 0  # a hit brings the window or the state at its end, and not at the last token
        # Siblings with different hits would not share the prompt's blocks, and might never fit.
        common = takewhile(lambda each: len(set(each)) == 1, zip(*all_hashes, strict=False))
        return min(max_hits, len(list(common)))
