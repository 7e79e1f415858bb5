"""Preemption by swapping: blocks wait in the worker's host memory, and need no recomputing."""

from typing import NamedTuple

from octavo_common.integers import cdiv
from octavo_scheduler.core.kv.block_pool import BlockPool, Moves
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.request.block_table import NO_BLOCK, BlockTable
from octavo_scheduler.core.request.state import RequestState, Sequence


class Swapped(NamedTuple):
    """A preempted request's blocks in host memory. A block that siblings share is there once."""

    pool: BlockPool
    tables: dict[Sequence, BlockTable]
    states: dict[Sequence, tuple[int, int]]  # each recurrent state's bundle and position


class SwappedRequests(dict[RequestState, Swapped]):
    """The swapped requests of all workers. Any worker may admit one, and so discard its blocks."""

    def discard(self, request: RequestState) -> None:
        if swapped := self.pop(request, None):
            swapped.pool.free({b for table in swapped.tables.values() for b in table.entries()})
            swapped.pool.free(bundle for bundle, _ in swapped.states.values())


class SwapSpace:
    """The pool of blocks in one worker's host memory."""

    def __init__(self, limits: Limits, device: BlockPool, swapped: SwappedRequests) -> None:
        self._device = device
        self._state_blocks = limits.state_blocks
        self.pool = BlockPool(limits.num_swap_blocks)
        self._block_size = limits.block_size
        self._swapped = swapped

    def holds(self, request: RequestState) -> bool:
        return request in self._swapped and self._swapped[request].pool is self.pool

    def swap_out(self, request: RequestState, moves: Moves) -> bool:
        """Adds to `moves` the copies that save all of each sequence's tokens except the last.

        Returns False if the request is still in its prefill, a recurrent state has taken a token
        that is not yet confirmed, or the pool has no room.
        """
        if request.unscored or any(sequence.is_prefilling for sequence in request.sequences):
            return False
        ends = {s: cdiv(len(s.tokens) - 1, self._block_size) for s in request.sequences}
        blocks = dict.fromkeys(b for s, end in ends.items() for b in s.block_table.entries(0, end))
        blocks.pop(NO_BLOCK, None)
        needed = len(blocks) + len(ends) * self._state_blocks
        is_ahead = any(s.state and s.state_position > len(s.tokens) for s in ends)
        if is_ahead or not blocks or needed > self.pool.num_free:
            return False
        states = {}
        for sequence in ends:
            if state := sequence.state:
                bundle = self.pool.allocate_bundle(self._state_blocks)
                moves += zip(
                    self._device.bundles[state.bundle], self.pool.bundles[bundle], strict=True
                )
                states[sequence] = bundle, sequence.state_position
        on_host = {block: self.pool.allocate() for block in blocks}
        moves += on_host.items()
        on_host[NO_BLOCK] = NO_BLOCK
        tables = {
            sequence: BlockTable(
                [on_host[b] for b in each[:end]] for each in sequence.block_table.groups
            )
            for sequence, end in ends.items()
        }
        self._swapped[request] = Swapped(self.pool, tables, states)
        return True

    def swap_in(self, request: RequestState, moves: Moves) -> None:
        """Adds to `moves` the copies that fill the request's newly allocated blocks.

        A block from the prefix cache needs no copy, and a block that siblings share needs one.
        """
        sources: dict[int, int] = {}
        for sequence in request.sequences:
            saved = self._swapped[request].tables[sequence].entries(sequence.num_published)
            new = sequence.block_table.entries(sequence.num_published)
            for block, source in zip(new, saved, strict=False):
                if block != NO_BLOCK:
                    sources.setdefault(block, source)
            sequence.num_computed = sequence.length - 1
            if state := sequence.state:
                bundle, state.position = self._swapped[request].states[sequence]
                moves += zip(
                    self.pool.bundles[bundle], self._device.bundles[state.bundle], strict=True
                )
        moves += [(source, block) for block, source in sources.items()]
