"""The core's entry point: one queue of requests, and the workers that run them."""

from array import array
from collections import abc

from octavo_common.protos.worker_pb2 import LateMasks, StepResult
from octavo_scheduler.core import late_masks, placement
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.planner import Planner
from octavo_scheduler.core.policy import position_switch
from octavo_scheduler.core.policy.queue import WaitingQueue
from octavo_scheduler.core.request.state import RequestState, Sequence, Status
from octavo_scheduler.core.results import Results
from octavo_scheduler.core.shared import Shared
from octavo_scheduler.core.step.step import Step
from octavo_scheduler.core.tasks.beam_search import BeamSearch
from octavo_scheduler.core.tasks.constrained import Constrained
from octavo_scheduler.core.tasks.sampling import Sampling
from octavo_scheduler.core.tasks.task import Task
from octavo_scheduler.core.worker_state import WorkerState
from octavo_scheduler.grammar.messages import Continuation
from octavo_scheduler.outputs import Failure, FailureReason
from octavo_scheduler.params import Adapter, Params
from octavo_scheduler.request import History
from octavo_scheduler.transitions import Cause


class Scheduler:
    """Decides what every worker runs: `plan` gives steps, and `apply` takes their results.

    Any other method may be called at any time between those two, whatever is in flight. Everything
    that happens to a request is added to `outputs`, from where the caller takes it.
    """

    def __init__(self, max_queue: int = 4096, priority_aging: float = 60.0) -> None:
        self.queue = WaitingQueue(max_queue, priority_aging)
        self._shared = shared = Shared(self.queue)
        self.requests, self.outputs, self.counts = shared.requests, shared.outputs, shared.counts
        self.workers: dict[str, WorkerState] = {}  # by id
        self._available: set[WorkerState] = set()  # includes every worker that can start more
        self._draining: list[WorkerState] = []
        self._holdups: placement.Holdups = {}

    # Requests.

    def add(
        self,
        request_id: str,
        prompt: abc.Iterable[int],
        params: Params,
        streams: abc.Sequence[int],
        arrival: float = 0.0,
        prompt_hashes: abc.Iterable[bytes] = (),
        start: Continuation | None = None,
        histories: abc.Sequence[History] = (),
    ) -> None:
        """Queues a request. Each choice's tokens will be reported under its number in `streams`.

        `prompt_hashes` spares the core from hashing the prompt's blocks. `start` is what the
        request's grammar allows first, if it has one. A request with `histories` has only those
        choices, and goes on as if it had been preempted there.
        """
        account = self.queue.accounts[params.team]
        sort_key = self.queue.sort_key(params.priority, arrival)
        request = RequestState(request_id, array("i", prompt), params, streams, account, sort_key)
        hashes = list(prompt_hashes)
        for choice, tokens, _ in histories or [History(0, ())]:
            own = request.prompt + array("i", tokens)
            request.sequences.append(Sequence(request, choice, own, hashes[:]))
        request.has_forked = bool(histories)
        position_switch.prepare(request)
        self.requests[request_id] = request
        self._shared.tasks[request] = self._task_for(request, start, histories)
        placed = (each for each in self.queue.placed if each.account is account)
        for overtaken in [each for each in placed if each.sort_key > sort_key]:
            self._unplace(overtaken)
        self.queue.add(request, is_stranded=self._is_stranded(request))

    def shed(self, newest: abc.Collection[str]) -> list[str]:
        """Cancels the requests that overfill the queue, and returns their ids.

        `newest` are the requests of the call just added. They stay all together, or not at all.
        """
        shed = [request.id for request in self.queue.overflow()]
        if not set(shed).isdisjoint(newest):
            shed = list(newest)
        for request_id in shed:
            self.cancel(request_id)
        return shed

    def cancel(self, request_id: str) -> None:
        """Ends a request wherever it is. It may have ended already."""
        if not (request := self.requests.get(request_id)):
            return
        if worker := self._running_on(request):
            worker.remove(request)
        else:
            self._unplace(request)
            self.queue.remove(request)
        self._shared.forget(request)

    def stop_choice(self, request_id: str, choice: int) -> None:
        """Ends one choice wherever it is: running, queued or swapped. It may have ended already."""
        if not (sequence := self._sequence(request_id, choice)):
            return
        request = sequence.request
        if len(request.sequences) == 1:
            self.cancel(request_id)
        elif worker := self._running_on(request):
            worker.stop_sequence(sequence)
        else:
            self._unplace(request)
            request.sequences.remove(sequence)

    def set_continuation(
        self, request_id: str, choice: int, continuation: Continuation | None
    ) -> None:
        """Answers a `MaskWanted`. None says that the answer is overdue, and is still to come."""
        if not (sequence := self._sequence(request_id, choice)):
            return
        if isinstance(task := self._shared.tasks[sequence.request], Constrained):
            task.set_continuation(choice, continuation)
            if worker := self._running_on(sequence.request):
                worker.note_change()
                worker.note_mask_news([sequence])
                Results(worker).verify(sequence)

    # Steps.

    def late_masks(self) -> list[tuple[str, LateMasks]]:
        """The masks that steps in flight can now be sent, each with its worker's id."""
        messages = []
        while self._shared.mask_news:
            worker_id, sequences = self._shared.mask_news.popitem()
            if worker := self.workers.get(worker_id):
                messages += [(worker_id, each) for each in late_masks.messages(worker, sequences)]
        return messages

    def plan(self) -> list[tuple[str, Step]]:
        """Every step that can be sent now, with its worker's id."""
        steps: list[tuple[str, Step]] = []
        changed = self._shared.changed
        # A round with no step may have withdrawn requests, which then get one more try.
        num_empty_rounds = 0
        while num_empty_rounds < 2:
            self._place()
            if not changed:
                break
            num_empty_rounds += 1
            for worker in [self.workers[each] for each in changed]:
                del changed[worker.id]
                if step := Planner(worker).plan():
                    steps.append((worker.id, step))
                    num_empty_rounds = 0
                    if len(worker.in_flight) < worker.limits.steps_in_flight:
                        worker.note_change()
                self._available.add(worker)
        return steps

    def apply(self, worker_id: str, result: StepResult) -> None:
        """Takes the result of the worker's oldest step in flight."""
        worker = self.workers[worker_id]
        if (wide := self._holdups.get(worker)) and wide.status is not Status.FINISHED:
            self.queue.note_empty_slots(wide, worker.num_seq_slots_free)
        step = worker.in_flight.popleft()
        worker.num_steps += 1
        worker.is_stalled = False
        worker.note_change()
        Results(worker).apply(step, result)
        if worker.in_flight and worker.in_flight[0].extras:
            worker.note_mask_news(worker.in_flight[0].masks.owed)
        if (piece := step.adapter_piece) and piece.message.is_last:
            if result.adapter_failed:
                self._fail_adapter(worker, piece.digest)
            else:
                worker.adapters.note_loaded(piece.digest)

    # Workers.

    def add_worker(self, worker_id: str, limits: Limits, process_id: str = "") -> None:
        """`process_id` is the same each time that one worker process joins."""
        if process_id:
            self._shared.quarantine.withdraw(process_id)
        worker = self.workers[worker_id] = WorkerState(worker_id, limits, self._shared)
        worker.note_change()
        self._fleet_changed()

    def remove_worker(self, worker_id: str, *, crashed: bool = False, process_id: str = "") -> None:
        """Preempts all of the worker's requests. Their tokens are here, so any worker can go on.

        A request that keeps crashing workers fails instead. Give `process_id` if the worker may
        only have lost its link: if that process joins again, the loss does not count as a crash.
        """
        worker = self.workers[worker_id]
        suspected = worker.requests_in_flight() if crashed else set()
        for request in [each for each in worker.running if each in suspected]:
            if self._shared.quarantine.strike(request, process_id):
                self._fail(request, FailureReason.CRASHES_WORKERS)
        self.counts["migrations"] += len(worker.running)
        while worker.running:
            worker.requeue(worker.running[-1], Cause.MOVED)
        worker.admission.withdraw_all()
        del self.workers[worker_id]
        self._shared.changed.pop(worker_id, None)
        self._available.discard(worker)
        self._fleet_changed()

    def drain_worker(self, worker_id: str) -> None:
        """Gives the worker no request that comes later. `drained` says when it can leave."""
        if not (worker := self.workers[worker_id]).is_draining:
            worker.is_draining = True
            worker.last_arrival = self.queue.num_arrivals
            self._fleet_changed()

    def note_stall(self, worker_id: str) -> None:
        """Keeps waiting requests away from the worker until its slow step ends."""
        self.workers[worker_id].is_stalled = True
        self.workers[worker_id].admission.withdraw_all()

    def drained(self) -> list[str]:
        """The draining workers that can leave, because no earlier request needs them."""
        return [worker.id for worker in self._draining if not self._is_needed(worker)]

    def stranded(self) -> set[str]:
        """The waiting requests that no present worker would take."""
        return {request.id for request in self.queue.stranded}

    def _task_for(
        self, request: RequestState, start: Continuation | None, histories: abc.Sequence[History]
    ) -> Task:
        if request.params.beam:
            return BeamSearch(request, self.outputs)
        if not (start or request.params.rules):
            return Sampling(request, self.outputs)
        starts = dict.fromkeys(range(request.params.n), start) if start else {}
        starts |= {each.choice: each.continuation for each in histories if each.continuation}
        return Constrained(request, self.outputs, starts)

    def _sequence(self, request_id: str, choice: int) -> Sequence | None:
        request = self.requests.get(request_id)
        return next((s for s in request.sequences if s.choice == choice), None) if request else None

    def _running_on(self, request: RequestState) -> WorkerState | None:
        is_running = request.status is Status.RUNNING
        return self.workers[request.worker_id] if is_running and request.worker_id else None

    def _place(self) -> None:
        self._holdups = {}
        if self.queue.num_unplaced:
            candidates = (*self._available, *map(self.workers.__getitem__, self._shared.changed))
            self._available = {worker for worker in candidates if worker.can_start_more}
            if self._available:
                self._holdups = placement.place(self.queue, self.workers.values(), self._available)

    def _unplace(self, request: RequestState) -> None:
        """Cancels a waiting request's reservation, if it has one."""
        if request.worker_id:
            worker = self.workers[request.worker_id]
            worker.admission.withdraw(request)
            self._available.add(worker)

    def _fail(self, request: RequestState, reason: FailureReason) -> None:
        self.cancel(request.id)
        self.outputs.events.append(Failure(request.id, reason))

    def _fail_adapter(self, worker: WorkerState, digest: str) -> None:
        """Sends elsewhere the requests that were waiting for the adapter, or else ends them."""
        waiting = [reservation.request for reservation in worker.admission.reservations]
        others = [w for w in self.workers.values() if digest not in w.adapters.failed]
        for request in (each for each in waiting if each.params.adapter == Adapter(digest)):
            if any(w is not worker and placement.would_take(w, request) for w in others):
                self._unplace(request)
            else:
                self._fail(request, FailureReason.ADAPTER_DOES_NOT_FIT)
        worker.adapters.note_failed(digest)

    def _fleet_changed(self) -> None:
        self._draining = [worker for worker in self.workers.values() if worker.is_draining]
        for request in list(self.queue.placed):
            self._unplace(request)
        self.queue.mark_stranded(self._is_stranded)

    def _is_stranded(self, request: RequestState) -> bool:
        return not any(placement.would_take(worker, request) for worker in self.workers.values())

    def _is_needed(self, draining: WorkerState) -> bool:
        staying = [worker for worker in self.workers.values() if not worker.is_draining]
        return any(
            placement.would_take(draining, request)
            and not any(w.could_hold(request) for w in staying)
            for requests in (draining.running, self.queue)
            for request in requests
        )
