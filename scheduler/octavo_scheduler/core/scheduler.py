"""The core's front: one queue of requests, and a planner for each worker."""

from collections.abc import Iterable
from itertools import count

from octavo_common.protos.worker_pb2 import StepResult
from octavo_scheduler.core.events import Token
from octavo_scheduler.core.params import Params
from octavo_scheduler.core.planner import Limits, Planner
from octavo_scheduler.core.queue import WaitingQueue
from octavo_scheduler.core.sequence import Sequence
from octavo_scheduler.core.step import Step


class Scheduler:
    def __init__(self) -> None:
        self.queue = WaitingQueue()
        self.planners: dict[str, Planner] = {}
        self.sequences: dict[str, Sequence] = {}
        self.num_migrations = 0
        self._past_preemptions = 0
        self._arrivals = count()

    @property
    def num_preemptions(self) -> int:
        return self._past_preemptions + sum(p.num_preemptions for p in self.planners.values())

    def add(self, key: str, prompt: Iterable[int], params: Params) -> None:
        self.sequences[key] = Sequence(key, prompt, params, rank=next(self._arrivals))
        self.queue.add(self.sequences[key])

    def cancel(self, key: str) -> None:
        """Ends a request wherever it is. It may have ended already."""
        if not (sequence := self.sequences.pop(key, None)):
            return
        for planner in self.planners.values():
            if sequence in planner.running:
                planner.release(sequence)
                return
        self.queue.remove(sequence)

    def add_worker(self, worker: str, limits: Limits) -> None:
        self.planners[worker] = Planner(limits, self.queue)

    def remove_worker(self, worker: str) -> None:
        """A lost worker is a preemption: every token is here, so any other can go on."""
        planner = self.planners.pop(worker)
        self._past_preemptions += planner.num_preemptions
        self.num_migrations += len(planner.running)
        while planner.running:
            planner.requeue(planner.running[-1])

    def stranded(self) -> set[str]:
        """The waiting requests that no present worker could hold."""
        longest = max((planner.limits.max_len for planner in self.planners.values()), default=0)
        return {sequence.key for sequence in self.queue if sequence.max_len > longest}

    def plan(self) -> list[tuple[str, Step]]:
        """Every step that can be sent now, with its worker. The least busy chooses first."""
        steps: list[tuple[str, Step]] = []
        while True:
            workers = sorted(self.planners.items(), key=lambda item: len(item[1].running))
            more = [(worker, step) for worker, planner in workers if (step := planner.plan())]
            if not more:
                return steps
            steps += more

    def apply(self, worker: str, result: StepResult) -> list[Token]:
        events = self.planners[worker].apply(result)
        for event in events:
            if event.finish:
                del self.sequences[event.key]
        return events
