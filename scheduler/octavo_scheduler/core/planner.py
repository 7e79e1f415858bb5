"""Plans one worker's steps.

There are no prefill and decode phases. A sequence has tokens, some of them computed, and each step
spends a budget of tokens on closing those gaps: running requests first, then newcomers.
"""

import math
from bisect import insort
from collections import Counter, deque

from octavo_common import wire
from octavo_common.protos.worker_pb2 import StepResult
from octavo_scheduler.core.events import Event, Failure, PromptLogprobs
from octavo_scheduler.core.group import Group
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.memory import Claim, Memory
from octavo_scheduler.core.pacing import Pacing
from octavo_scheduler.core.queue import WaitingQueue, by_rank
from octavo_scheduler.core.step import Step
from octavo_scheduler.core.swap import SwapSpace


class Planner:
    def __init__(self, limits: Limits, queue: WaitingQueue, counts: Counter[str]) -> None:
        self.limits, self._queue, self._counts = limits, queue, counts
        self.memory = Memory(limits)
        self.swap_space = SwapSpace(limits.num_swap_blocks, limits.block_size)
        self._pacing = Pacing(limits)
        self.running: list[Group] = []  # best rank first
        self.num_seats_taken = 0  # the most sequences that the running requests can have
        self.in_flight: deque[Step] = deque()
        self.num_steps = 0

    def could_hold(self, group: Group) -> bool:
        return group.max_len <= self.limits.max_len(group.params.width, len(group.prompt))

    def plan(self) -> Step | None:
        """The next step, if there is room for one and anything to do."""
        if len(self.in_flight) >= self.limits.steps_in_flight:
            return None
        step = Step(self.num_steps + len(self.in_flight), self.limits.block_size)
        num_running = len(self.running)
        self._continue_running(step)
        if len(self.running) == num_running:  # else blocks are too short for a newcomer
            self._admit_waiting(step)
        if step.is_empty:
            return None
        self.in_flight.append(step)
        return step

    def apply(self, result: StepResult) -> list[Event]:
        """Takes the result of the oldest step in flight."""
        step, events = self.in_flight.popleft(), list[Event]()
        self.num_steps += 1
        logprobs = step.read_logprobs(result)
        for group, sequence, num_written, scores in step.chunks(logprobs):
            self.memory.cache.publish(sequence, num_written)
            if not all(math.isfinite(entry[0][1]) for entry in scores):
                events.append(self._fail(group))
            elif scores:
                group.first_unscored += len(scores)
                events.append(PromptLogprobs(group.key, scores))
        for group, sequence, token, entry in step.tokens(result, logprobs):
            if token == wire.NO_TOKEN:
                events.append(self._fail(group))
                continue
            events += group.receive(sequence, token, entry, self.memory)
            if not group.sequences:
                self.release(group)
        return events

    def release(self, group: Group) -> None:
        self.running.remove(group)
        self.num_seats_taken -= group.params.width
        group.release(self.memory)

    def requeue(self, group: Group) -> None:
        self.release(group)
        self._queue.add(group)

    def _fail(self, group: Group) -> Failure:
        self.release(group)
        group.sequences.clear()
        return Failure(group.key)

    def _continue_running(self, step: Step) -> None:
        # Preemption only shortens the list from its end, so what the step holds is never taken.
        seats_so_far = 0
        for group in self.running:
            seats_so_far += group.params.width
            if not (budget := self._budget(step)):
                break
            if self._make_room(step, group):
                # A long prompt leaves a token for each sequence behind it, so no stream stalls.
                behind = self.num_seats_taken - seats_so_far
                self._schedule(step, group, max(budget - behind, min(budget, group.params.width)))

    def _make_room(self, step: Step, group: Group) -> bool:
        """Preempts from the worst rank up. False if that reached the group itself."""
        needed = self.memory.blocks_to_grow(group.sequences)
        while needed > self.memory.pool.num_free:
            victim = self.running[-1]
            if victim.is_scored:
                victim.swapped = self.swap_space.swap_out(victim.sequences, step.swaps_out)
            self._counts.update(preemptions=1, swaps=int(victim.swapped is not None))
            self.requeue(victim)
            if victim is group:
                return False
        if needed:
            step.copies += self.memory.grow(group.sequences)
        return True

    def _admit_waiting(self, step: Step) -> None:
        if not self._pacing.allows(step.id, len(self._queue), len(self.running)):
            return
        admitted = []
        for group in self._queue:
            seats = self.num_seats_taken + group.params.width
            if not self._budget(step) or seats > self.limits.max_num_seqs:
                break
            if not self.could_hold(group) or group.awaited in self.memory.cache.promised:
                continue
            claim = self.memory.claim(group.sequences, group.max_cached_tokens)
            if claim.awaited:
                group.awaited = claim.awaited
            elif claim.num_blocks > self.memory.pool.num_free:
                break  # no overtaking, or a large request would starve
            else:
                self._admit(step, group, claim)
                admitted.append(group)
        for group in admitted:
            self._queue.remove(group)

    def _admit(self, step: Step, group: Group, claim: Claim) -> None:
        self.memory.allocate(group.sequences, claim)
        step.admitted[group.key] = group.sequences[0].num_computed_tokens
        if group.swapped and group.swapped.space is self.swap_space:
            self.swap_space.swap_in(group.swapped, group.sequences, step.swaps_in)
        group.discard_swapped()
        group.has_run, group.awaited = True, None
        insort(self.running, group, key=by_rank)
        self.num_seats_taken += group.params.width
        self._pacing.note_admission(step.id)
        self._schedule(step, group, self._budget(step))

    def _schedule(self, step: Step, group: Group, budget: int) -> None:
        for sequence in group.sequences:
            if count := min(budget, sequence.num_tokens_to_compute):
                budget -= count
                step.add_chunk(group, sequence, count)
                if sequence.num_computed_tokens == len(sequence.tokens):
                    group.sample(sequence, step, self.memory)

    def _budget(self, step: Step) -> int:
        return self.limits.max_num_batched_tokens - step.num_tokens
