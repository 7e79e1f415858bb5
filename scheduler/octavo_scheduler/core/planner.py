"""Plans one worker's steps.

Prefill and decode share a step. A sequence has tokens, some of them computed, and each step spends
a budget of tokens on the rest: first on decodes, then on running prefills, then on new requests.
Most decodes are steady rows of the persistent batch, which the planner never looks at one by one.
"""

from octavo_scheduler.core.gates import GATES
from octavo_scheduler.core.kv.block_manager import Allocation
from octavo_scheduler.core.policy import position_switch
from octavo_scheduler.core.policy.queue import by_turn
from octavo_scheduler.core.request.state import RequestState, Sequence, Status
from octavo_scheduler.core.step.block_moves import BlockMoves
from octavo_scheduler.core.step.step import Step
from octavo_scheduler.core.step_builder import StepBuilder
from octavo_scheduler.core.worker_state import WorkerState
from octavo_scheduler.transitions import Admitted


class Planner:
    """Decides a step's budget, its preemptions and its admissions.

    Invariants:
    - Preemption takes the request whose turn is last, so the first request always advances.
    - A full-attention group has blocks for all of a running request's tokens but the newest.
    """

    def __init__(self, worker: WorkerState) -> None:
        self._worker = worker
        self._shared = worker.shared
        self._blocks = worker.batch.blocks

    def plan(self) -> Step | None:
        """The next step, if the worker can take one and there is anything to do."""
        worker = self._worker
        if worker.suspects:
            worker.suspects = list(filter(self._shared.quarantine.is_suspect, worker.suspects))
        for holds in GATES:
            if holds(worker):
                return None
        adapter_piece = worker.adapters.next_piece()
        if worker.speculator.drafter:  # prompts make better use of a step than drafts do
            is_busy = worker.num_prefill_tokens or worker.admission.reservations or worker.suspects
            requests = [] if is_busy else worker.running
            worker.speculator.choose(requests, worker.load, worker.waits_for_masks)

        # If some running sequences must be left out, the earliest requests go first.
        budget = worker.limits.max_num_batched_tokens
        due = self._due(in_order=bool(worker.suspects) or worker.num_running_slots > budget)
        step = Step(worker.num_steps + len(worker.in_flight))
        has_preempted = bool(due) and self._grow_or_preempt(due, step.moves)
        decodes, chunks = self._sort_out(due) if due else ([], [])
        builder = StepBuilder(worker, step, decodes[:budget])
        self._add_chunks(builder, chunks)

        num_running = len(worker.running)
        if has_preempted or worker.suspects:
            worker.admission.withdraw_all()
        elif worker.prefill_delay.allows(step.id, len(self._shared.queue), num_running):
            chunks += self._admit_placed(builder)
        worker.num_prefill_tokens = sum([max(0, s.length - 1 - s.num_computed) for s in chunks])
        has_admitted = len(worker.running) > num_running
        if not (step.forward.num_tokens or has_admitted or adapter_piece or step.moves.swaps_out):
            return None
        step.adapter_piece = adapter_piece
        worker.in_flight.append(builder.close())
        return step

    def _num_ready(self, sequence: Sequence) -> int:
        """How many of the sequence's tokens could be computed now. Its last one needs a sample."""
        if sequence.length >= sequence.stop_len or sequence.draft:
            return 0
        if sequence.state and sequence.state.is_awaited:
            return 0
        worker = self._worker
        needs_mask_first = worker.waits_for_masks or sequence in worker.speculator.chosen
        can_sample = self._shared.tasks[sequence.request].can_sample(sequence, not needs_mask_first)
        return sequence.length - sequence.num_computed - (not can_sample)

    def _due(self, in_order: bool) -> dict[RequestState, list[Sequence]]:
        """The sequences that are not steady, and have tokens ready."""
        worker = self._worker
        if in_order:
            for sequence in worker.batch.sequences.values():
                worker.batch.interrupt(sequence)
            requests = worker.suspects[:1] or worker.running
            sequences = [sequence for request in requests for sequence in request.sequences]
        else:
            sequences = worker.batch.due_sequences()
        due: dict[RequestState, list[Sequence]] = {}
        for sequence in sequences:
            if not sequence.is_running:  # a sibling has just had its request requeued
                continue
            if self._num_ready(sequence):
                due.setdefault(sequence.request, []).append(sequence)
            elif position_switch.is_due(sequence.request):
                worker.requeue(sequence.request)
        return due

    def _grow_or_preempt(self, due: dict[RequestState, list[Sequence]], moves: BlockMoves) -> bool:
        """Gets the blocks for the due sequences' next chunks. Returns whether that preempted."""
        worker, blocks = self._worker, self._blocks
        growth = {request: blocks.plan_growth(sequences) for request, sequences in due.items()}
        needed = sum([each.num_blocks for each in growth.values()])
        if is_short := needed > blocks.pool.num_free:
            worker.running.sort(key=by_turn)
        while needed > blocks.pool.num_free:
            victim = worker.running[-1]
            is_swapped = worker.swap_space.swap_out(victim, moves.swaps_out)
            self._shared.counts.update(preemptions=1, swaps=int(is_swapped))
            worker.requeue(victim)
            needed -= growth.pop(victim).num_blocks if victim in growth else 0
            due.pop(victim, None)
        for each in growth.values():
            blocks.grow(each, moves.copies)
        return is_short

    def _sort_out(
        self, due: dict[RequestState, list[Sequence]]
    ) -> tuple[list[Sequence], list[Sequence]]:
        """Returns the sequences that only decode, and the others in the order of their chunks."""
        worker = self._worker
        decodes, extended, prefills = [], [], []
        for request, sequences in due.items():
            forced = self._shared.tasks[request].forced_tokens
            for sequence in sequences:
                if not sequence.has_sampled:
                    prefills.append(sequence)
                elif sequence in worker.speculator.chosen or (
                    worker.waits_for_masks and forced(sequence)
                ):
                    extended.append(sequence)
                else:
                    decodes.append(sequence)
        # A sibling may rely on an earlier one to compute their shared blocks.
        prefills.sort(key=lambda s: (worker.running.index(s.request), s.request.sequences.index(s)))
        return decodes, extended + prefills

    def _add_chunks(self, builder: StepBuilder, sequences: list[Sequence]) -> None:
        for index, sequence in enumerate(sequences, 1):
            if count := min(builder.budget, self._num_ready(sequence)):
                builder.add_chunk(sequence, count, num_behind=len(sequences) - index)

    def _admit_placed(self, builder: StepBuilder) -> list[Sequence]:
        """Starts the placed requests, while the budget lasts. Returns their sequences."""
        admitted = []
        if self._worker.admission.reservations and builder.budget:
            for request, allocation in self._worker.admission.take_ready():
                self._admit(request, allocation, builder.step)
                admitted += request.sequences
                if self._shared.quarantine.is_suspect(request):
                    self._worker.suspects.append(request)  # this step shows that the worker lives
                else:
                    self._add_chunks(builder, request.sequences[:])
                if not builder.budget:
                    break
        return admitted

    def _admit(self, request: RequestState, allocation: Allocation, step: Step) -> None:
        worker, shared = self._worker, self._shared
        self._blocks.allocate(allocation.prefill, step.moves.copies)
        request.fingerprint = fingerprint = worker.limits.fingerprint
        has_output = bool(request.num_scored or request.num_generated)
        progress = request.sequences[0].num_computed, has_output, request.params.max_tokens
        shared.outputs.events.append(Admitted(request.id, worker.id, fingerprint, *progress))
        if request.status is Status.WAITING:  # a team does not pay for recomputation
            request.account.charge(sum(s.length - s.num_computed for s in request.sequences))
        if worker.swap_space.holds(request):
            worker.swap_space.swap_in(request, step.moves.swaps_in)
        shared.swapped.discard(request)
        worker.add(request)
        worker.prefill_delay.note_admission(step.id)
