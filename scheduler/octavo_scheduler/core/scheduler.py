"""The core's front: one queue of requests, and a planner for each worker."""

from collections import Counter
from collections.abc import Iterable

from octavo_common.protos.worker_pb2 import StepResult
from octavo_scheduler.core.decoding.beam_search import BeamSearch
from octavo_scheduler.core.decoding.parallel_sampling import ParallelSampling
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.planner import Planner
from octavo_scheduler.core.policy import quarantine
from octavo_scheduler.core.policy.placement import Placement, places_for
from octavo_scheduler.core.policy.queue import WaitingQueue
from octavo_scheduler.core.sequence_group import SequenceGroup
from octavo_scheduler.core.step import Step
from octavo_scheduler.outputs import Event
from octavo_scheduler.params import Params


class Scheduler:
    def __init__(self, max_queue: int = 4096, priority_aging: float = 60.0) -> None:
        self.queue = WaitingQueue(max_queue, priority_aging)
        self.planners: dict[str, Planner] = {}
        self.groups: dict[str, SequenceGroup] = {}
        self.counts = Counter[str]()  # of preemptions, swaps and migrations

    def add(
        self, key: str, prompt: Iterable[int], params: Params, arrival: float = 0.0
    ) -> str | None:
        """Queues a request. If the queue is then too long, gives the key that was shed from it."""
        kind = BeamSearch if params.beam else ParallelSampling
        self.groups[key] = kind(key, prompt, params, self.queue.sort_key(params.priority, arrival))
        self.queue.add(self.groups[key])
        if shed := self.queue.overflow():
            self.cancel(shed.key)
        return shed.key if shed else None

    def cancel(self, key: str) -> None:
        """Ends a request wherever it is. It may have ended already."""
        if not (group := self.groups.pop(key, None)):
            return
        if planner := self._planner_of(group):
            planner.release(group)
        else:
            self.queue.remove(group)
            group.discard_swapped()

    def stop_choice(self, key: str, choice: int) -> None:
        """Ends one choice. Call it between the `apply` that gave its token and the next `plan`."""
        if not (group := self.groups.get(key)) or not (planner := self._planner_of(group)):
            return
        for sequence in [s for s in group.sequences if s.choice == choice]:
            group.end(sequence, planner.block_manager)
        if not group.sequences:
            self.cancel(key)

    def add_worker(self, worker: str, limits: Limits) -> None:
        self.planners[worker] = Planner(limits, self.queue, self.counts)

    def remove_worker(self, worker: str, *, crashed: bool = False) -> list[str]:
        """A lost worker is a preemption: every token is here, so any other can go on.

        Gives the requests that have ended instead, since they are what crashes workers.
        """
        planner = self.planners[worker]
        present = {group for step in planner.in_flight for group in step.groups if crashed}
        guilty = [group.key for group in quarantine.strike(present.intersection(planner.running))]
        for key in guilty:
            self.cancel(key)
        self.counts["migrations"] += len(planner.running)
        while planner.running:
            planner.requeue(planner.running[-1])
        del self.planners[worker]
        return guilty

    def drained(self) -> list[str]:
        """The draining workers that can go: no request that has begun has need of them."""
        return [
            worker
            for worker, planner in self.planners.items()
            if planner.is_draining
            and not any(planner in self._places(g) for g in (*planner.running, *self.queue))
        ]

    def stranded(self) -> set[str]:
        """The waiting requests that no present worker would take."""
        return {group.key for group in self.queue if not self._places(group)}

    def plan(self) -> list[tuple[str, Step]]:
        """Every step that can be sent now, with its worker."""
        steps: list[tuple[str, Step]] = []
        while True:
            has_queue, num_before = len(self.queue) > 0, len(steps)
            for worker, planner in self.planners.items():
                # Most of a large fleet is busy or idle, and must cost next to nothing here.
                if len(planner.in_flight) == planner.limits.steps_in_flight:
                    continue
                if planner.has_changed or has_queue:
                    placement = Placement(planner, self.planners.values())
                    if step := planner.plan(placement.belongs_here):
                        steps.append((worker, step))
            if len(steps) == num_before and has_queue == (len(self.queue) > 0):
                return steps

    def apply(self, worker: str, result: StepResult) -> list[Event]:
        events = self.planners[worker].apply(result)
        for event in events:
            if event.key in self.groups and not self.groups[event.key].sequences:
                del self.groups[event.key]
        return events

    def _planner_of(self, group: SequenceGroup) -> Planner | None:
        return next((p for p in self.planners.values() if group in p.running), None)

    def _places(self, group: SequenceGroup) -> list[Planner]:
        return places_for(group, self.planners.values())
