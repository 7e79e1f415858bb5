"""The core's view of one worker."""

from bisect import insort
from collections import deque
from collections.abc import Iterable

from octavo_scheduler.core.adapters import AdapterSlots
from octavo_scheduler.core.batch.persistent_batch import PersistentBatch
from octavo_scheduler.core.kv.swap import SwapSpace
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.policy import position_switch
from octavo_scheduler.core.policy.admission import Admission, Reservation
from octavo_scheduler.core.policy.prefill_delay import PrefillDelay
from octavo_scheduler.core.policy.queue import by_turn
from octavo_scheduler.core.request.state import RequestState, Sequence, Status
from octavo_scheduler.core.shared import Shared
from octavo_scheduler.core.speculation.depth import Load
from octavo_scheduler.core.speculation.speculator import Speculator
from octavo_scheduler.core.step.step import Step
from octavo_scheduler.transitions import Cause, Interrupted


class WorkerState:
    """One worker's running requests, blocks and steps, and the load that placement compares."""

    def __init__(self, worker_id: str, limits: Limits, shared: Shared) -> None:
        self.id = worker_id
        self.limits = limits
        self.max_len = limits.max_len()  # of a sequence that has the pool to itself
        self.shared = shared
        self.batch = PersistentBatch(limits)
        self.swap_space = SwapSpace(limits, self.batch.blocks.pool, shared.swapped)
        self.adapters = AdapterSlots(limits.max_loras, shared.counts)
        self.admission = Admission(self.batch.blocks, self.swap_space, self.adapters, shared.queue)
        self.speculator = Speculator(limits, self.batch, shared.tasks, shared.counts)
        self.prefill_delay = PrefillDelay(limits)
        self.running: list[RequestState] = []  # sorted by turn at admission, and before preemption
        self.awaited: list[RequestState] = []  # see `gates.awaits_masks`
        self.suspects: list[RequestState] = []  # see quarantine.py; the first runs alone
        self.in_flight: deque[Step] = deque()  # results arrive in this order
        self.num_steps = 0  # that have finished
        self.num_prefill_tokens = 0  # that running requests have left after the steps in flight
        self.num_running_slots = 0
        self._slots: dict[RequestState, int] = {}  # what each running request adds to that
        self._num_unconstrained = 0  # the running requests whose tasks need no last token
        self.is_draining = False
        self.last_arrival = 0  # if it is draining, the number of the last request before the drain
        self.is_stalled = False  # whether its step is taking so long that no request should wait

    @property
    def num_seq_slots_taken(self) -> int:
        return self.num_running_slots + self.admission.num_seq_slots

    @property
    def num_seq_slots_free(self) -> int:
        return self.limits.max_num_seqs - self.num_running_slots - self.admission.num_seq_slots

    @property
    def num_tokens_queued(self) -> int:
        """The tokens that the worker must compute before those of one more request."""
        return self._num_tokens_unplanned + sum(
            [step.forward.num_tokens for step in self.in_flight]
        )

    @property
    def can_start_more(self) -> bool:
        """Whether its next step has a sequence slot and some tokens to spare."""
        return (
            self.num_running_slots + self.admission.num_seq_slots < self.limits.max_num_seqs
            and self._num_tokens_unplanned < self.limits.max_num_batched_tokens
            and not (self.is_stalled or self.suspects)
        )

    @property
    def waits_for_masks(self) -> bool:
        """Whether steps wait for masks. They do only if every running request needs that.

        Waiting lets a step take forced tokens too, which saves whole steps. Beside any other
        request, waiting would idle the worker, so masks follow their steps instead.
        """
        return not self._num_unconstrained

    @property
    def load(self) -> Load:
        steps = [step for step in self.in_flight if step.extras]
        drafting = {
            each.request for step in steps for each in step.drafts.by_sequence if each.draft
        }
        return Load(len(self.running), self.num_running_slots, drafting)

    def could_hold(self, request: RequestState) -> bool:
        """Whether the request fits the worker's empty pool at its full length."""
        if request.params.width == 1:
            return request.max_len <= self.max_len
        shape = request.max_len, request.params.width, len(request.prompt)
        return self.limits.layout.blocks_needed(*shape) <= self.limits.num_blocks

    def requests_in_flight(self) -> set[RequestState]:
        """The requests that have tokens in a step whose result has not come."""
        found = [chunk.sequence for step in self.in_flight for chunk in step.forward.chunks]
        for lineup in (step.samples.lineup for step in self.in_flight):
            found += filter(
                None, (self.batch.sequence_of(lineup, i) for i in range(len(lineup.rows)))
            )
        return {sequence.request for sequence in found}

    def note_change(self) -> None:
        self.shared.changed[self.id] = None

    def note_mask_news(self, sequences: Iterable[Sequence]) -> None:
        for step in self.in_flight:
            if step.extras and step.masks.owed:
                self.shared.mask_news[self.id] += sequences
                return

    def reserve(self, reservation: Reservation) -> None:
        """Takes a request that placement has chosen this worker for."""
        reservation.request.worker_id = self.id
        self.admission.reserve(reservation)
        self.note_change()

    def add(self, request: RequestState) -> None:
        """Starts running a request that has just been given its blocks."""
        request.status = Status.RUNNING
        for sequence in request.sequences:
            self.batch.add(sequence)
        insort(self.running, request, key=by_turn)
        self._slots[request] = 0
        self.recount(request)
        self._num_unconstrained += not self.shared.tasks[request].needs_last_token

    def recount(self, request: RequestState) -> None:
        """Updates the slots of a running request, which may have lost sequences."""
        self.num_running_slots += request.num_seq_slots - self._slots[request]
        self._slots[request] = request.num_seq_slots

    def stop_sequence(self, sequence: Sequence) -> None:
        """Ends one of a running request's several sequences."""
        # In a prefill, its siblings may rely on it to compute the blocks that they share.
        must_restart = sequence.is_prefilling
        self.shared.tasks[sequence.request].end(sequence, self.batch)
        self.recount(sequence.request)
        self.note_mask_news([sequence])
        self.note_change()
        if must_restart:
            self.requeue(sequence.request)

    def remove(self, request: RequestState) -> None:
        """Takes a running request off the worker, and frees its blocks."""
        task = self.shared.tasks[request]
        for sequence in request.sequences:
            self.batch.remove(sequence)
        task.note_interruption()
        self.note_mask_news(request.sequences)
        self.running.remove(request)
        if request in self.suspects:
            self.suspects.remove(request)
        self.num_running_slots -= self._slots.pop(request)
        self._num_unconstrained -= not task.needs_last_token
        self.adapters.release(request.params.adapter)
        self.shared.queue.note_stopped(request)
        request.worker_id = None
        self.note_change()

    def requeue(self, request: RequestState, cause: Cause = Cause.PREEMPTED) -> None:
        self.remove(request)
        request.status = Status.PREEMPTED
        if position_switch.prepare(request):
            self.shared.swapped.discard(request)
        self.shared.queue.add(request)
        self.shared.outputs.events.append(Interrupted(request.id, cause))

    @property
    def _num_tokens_unplanned(self) -> int:
        """The tokens that wait for a step: one for each running sequence, and all prefills."""
        return self.num_running_slots + self.num_prefill_tokens + self.admission.num_tokens
