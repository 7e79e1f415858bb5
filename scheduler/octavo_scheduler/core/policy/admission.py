"""Reserves room on one worker for the requests placed there, and says when each can start."""

from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass

from octavo_scheduler.core.adapters import AdapterSlots
from octavo_scheduler.core.kv.block_manager import Allocation, BlockManager
from octavo_scheduler.core.kv.swap import SwapSpace
from octavo_scheduler.core.policy.queue import WaitingQueue, by_turn
from octavo_scheduler.core.request.state import RequestState, Status


@dataclass(eq=False)
class Reservation:
    """The room that a waiting request needs on a worker."""

    request: RequestState
    num_seq_slots: int
    num_blocks: int
    num_tokens: int  # to compute before it can sample
    free_hits: set[int]  # its cached blocks that nobody holds; each counts in one reservation
    awaited_hash: bytes | None = None  # of the last block that another request computes for it


class Admission:
    """One worker's reservations, in the order of the queue.

    Looking a long prompt up in the prefix cache is slow. So a request that has to wait, for free
    blocks or for a prefix, is looked up again only once those blocks or that prefix are there.
    """

    def __init__(
        self,
        block_manager: BlockManager,
        swap_space: SwapSpace,
        adapters: AdapterSlots,
        queue: WaitingQueue,
    ) -> None:
        self._swap_space = swap_space
        self._adapters = adapters
        self._block_manager = block_manager
        self._queue = queue
        self.reservations: list[Reservation] = []
        # The sums over all reservations.
        self.num_seq_slots = 0
        self.num_blocks = 0
        self.num_tokens = 0
        self._reserved_hits: set[int] = set()  # so that a common prefix is reserved once
        self._too_large: Reservation | None = None  # the last try that lacked free blocks

    def is_known_not_to_fit(self, request: RequestState) -> bool:
        """Whether `try_fit` has failed for the request, and too few blocks were freed since."""
        known = self._too_large
        return known is not None and known.request is request and not self._fits(known)

    def try_fit(self, request: RequestState, num_tokens: int) -> Reservation | None:
        """A reservation to pass to `reserve`, if enough blocks are free. It reserves nothing."""
        allocation, num_blocks = self._look_up(request)
        hits = allocation.free_hits
        num_blocks -= len(hits & self._reserved_hits)
        reservation = Reservation(request, request.num_seq_slots, num_blocks, num_tokens, hits)
        self._too_large = None if self._fits(reservation) else reservation
        return None if self._too_large else reservation

    def reserve(self, reservation: Reservation) -> None:
        request = reservation.request
        request.adapter_slot = self._adapters.acquire(request.params.adapter)
        self._queue.mark_placed(request)
        insort(self.reservations, reservation, key=lambda each: by_turn(each.request))
        self._reserved_hits |= reservation.free_hits
        self._count(reservation, 1)

    def withdraw(self, request: RequestState) -> None:
        """Cancels the request's reservation, so that placement looks at it again."""
        self._remove(next(each for each in self.reservations if each.request is request))
        self._adapters.release(request.params.adapter)
        self._queue.mark_unplaced(request)
        request.worker_id = None

    def withdraw_all(self) -> None:
        while self.reservations:
            self.withdraw(self.reservations[0].request)

    def take_ready(self) -> Iterator[tuple[RequestState, Allocation]]:
        """Dequeues each request that can start now. The caller must allocate its blocks at once.

        A request that waits for its adapter or a promised prefix keeps its room. Others may pass.
        """
        blocks_kept = 0
        hits_kept: set[int] = set()  # so that a common prefix is kept once
        for reservation in self.reservations[:]:
            request = reservation.request
            awaits_prefix = reservation.awaited_hash in self._block_manager.prefix_cache.promised
            if self._adapters.is_ready(request.params.adapter) and not awaits_prefix:
                allocation, num_blocks = self._look_up(request)
                num_blocks -= len(allocation.free_hits & hits_kept)
                if num_blocks > self._block_manager.pool.num_free - blocks_kept:
                    self.withdraw_all()  # running requests have grown into the reserved blocks
                    return
                if not allocation.prefill.awaited:
                    self._remove(reservation)
                    self._queue.remove(request)
                    self._too_large = None  # that request may share a prefix with this one
                    yield request, allocation
                    continue
                self._await_prefix(reservation, allocation, num_blocks)
            blocks_kept += reservation.num_blocks
            hits_kept |= reservation.free_hits

    def _await_prefix(
        self, reservation: Reservation, allocation: Allocation, num_blocks: int
    ) -> None:
        sequence = reservation.request.sequences[0]
        reusable = self._block_manager.prefix_cache.num_reusable_tokens(sequence)
        self._count(reservation, -1)
        reservation.awaited_hash = allocation.prefill.awaited[-1]
        reservation.free_hits = allocation.free_hits
        reservation.num_blocks = num_blocks
        reservation.num_tokens = sequence.length - reusable
        self._count(reservation, 1)

    def _look_up(self, request: RequestState) -> tuple[Allocation, int]:
        """The request's allocation, and how many blocks must be free for it to start."""
        manager = self._block_manager
        allocation = manager.plan_allocation(request, self._swap_space.holds(request))
        num_blocks = allocation.num_blocks
        if request.status is Status.PREEMPTED:  # or else its next token would preempt it again
            num_blocks += manager.blocks_for_next_tokens(request.sequences)
        # A window's need is overestimated. The cap is safe, since any request fits the empty pool.
        return allocation, min(num_blocks, manager.pool.num_blocks)

    def _fits(self, reservation: Reservation) -> bool:
        return reservation.num_blocks <= self._block_manager.pool.num_free - self.num_blocks

    def _remove(self, reservation: Reservation) -> None:
        self.reservations.remove(reservation)
        if not self.reservations:
            self._reserved_hits.clear()
        self._count(reservation, -1)

    def _count(self, reservation: Reservation, sign: int) -> None:
        self.num_seq_slots += sign * reservation.num_seq_slots
        self.num_blocks += sign * reservation.num_blocks
        self.num_tokens += sign * reservation.num_tokens
