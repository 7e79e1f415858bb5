"""Plans one worker's steps.

There are no prefill and decode phases. A sequence has tokens, some of them computed, and each step
spends a budget of tokens on closing those gaps: running requests first, then newcomers.
"""

import math
from bisect import insort
from collections import Counter, deque
from collections.abc import Callable

from octavo_common import wire
from octavo_common.protos.worker_pb2 import StepResult
from octavo_scheduler.core import decode_fast_path
from octavo_scheduler.core.kv.block_manager import BlockManager, Claim
from octavo_scheduler.core.kv.swap import SwapSpace
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.policy import quarantine
from octavo_scheduler.core.policy.pacing import Pacing
from octavo_scheduler.core.policy.queue import WaitingQueue, by_sort_key
from octavo_scheduler.core.sequence_group import SequenceGroup
from octavo_scheduler.core.step import Step
from octavo_scheduler.outputs import Event, Failure, PromptLogprobs


class Planner:
    def __init__(self, limits: Limits, queue: WaitingQueue, counts: Counter[str]) -> None:
        self.limits, self._queue, self._counts = limits, queue, counts
        self.block_manager = BlockManager(limits)
        self.swap_space = SwapSpace(limits.num_swap_blocks, limits.block_size)
        self._pacing = Pacing(limits)
        self.running: list[SequenceGroup] = []  # best rank first
        self.in_flight: deque[Step] = deque()
        self.num_steps = 0
        self.is_draining = False
        self.is_stalled = False  # its step is taking long, so nothing should wait for it
        self.has_changed = False  # since it last found nothing to do
        self._suspects: list[SequenceGroup] = []

    @property
    def num_seq_slots_taken(self) -> int:
        return sum(group.num_seq_slots for group in self.running)

    @property
    def num_tokens_in_flight(self) -> int:
        return sum(step.num_tokens for step in self.in_flight)

    def could_hold(self, group: SequenceGroup) -> bool:
        return group.max_len <= self.limits.max_len(group.params.width, len(group.prompt))

    def plan(self, belongs_here: Callable[[SequenceGroup], bool]) -> Step | None:
        """The next step, if there is room for one and anything to do."""
        self.has_changed = False
        self._suspects = [
            g for g in self._suspects if g in self.running and quarantine.is_suspect(g)
        ]
        if len(self.in_flight) >= (1 if self._suspects else self.limits.steps_in_flight):
            return None
        step = Step(self.num_steps + len(self.in_flight), self.limits.block_size)
        preemptions = self._counts["preemptions"]
        self._continue(step, self._suspects[:1] or self.running)
        blocks_ran_out = self._counts["preemptions"] > preemptions
        if not blocks_ran_out and not self._suspects:
            self._admit_waiting(step, belongs_here)
        if step.is_empty:
            return None
        self.in_flight.append(step)
        self.has_changed = True
        return step

    def apply(self, result: StepResult) -> list[Event]:
        """Takes the result of the oldest step in flight."""
        step, events = self.in_flight.popleft(), list[Event]()
        self.num_steps, self.is_stalled, self.has_changed = self.num_steps + 1, False, True
        logprobs = step.read_logprobs(result)  # the chunks take theirs first, then the tokens
        for group, sequence, num_written, scores in step.read_chunks(logprobs):
            self.block_manager.cache.publish(sequence, num_written)
            if not all(math.isfinite(entry[0][1]) for entry in scores):
                events.append(self._fail(group))
            elif scores:
                group.first_unscored += len(scores)
                events.append(PromptLogprobs(group.key, scores))
        for (group, sequence, epoch), token, entry in step.read_samples(result, logprobs):
            if sequence.epoch != epoch:
                continue
            if token == wire.NO_TOKEN:
                events.append(self._fail(group))
                continue
            events += group.receive(sequence, token, entry, self.block_manager)
            if not group.sequences:
                self.release(group)
        return events

    def release(self, group: SequenceGroup) -> None:
        self.running.remove(group)
        self.has_changed = True
        group.release(self.block_manager)

    def requeue(self, group: SequenceGroup) -> None:
        self.release(group)
        self._queue.add(group)

    def _fail(self, group: SequenceGroup) -> Failure:
        self.release(group)
        group.sequences.clear()
        return Failure(group.key)

    def _continue(self, step: Step, groups: list[SequenceGroup]) -> None:
        # Preemption only shortens the list from its end, so what the step holds is never taken.
        index, pool = 0, self.block_manager.pool
        while index < len(groups) and (budget := self._budget(step)):
            group = groups[index]
            if group.uses_fast_path and (
                count := decode_fast_path.add_decodes(
                    step, groups[index : index + budget], pool, self.limits.block_size
                )
            ):
                index += count
                continue
            index += 1
            if self._make_room(step, group):
                self._schedule(step, group, min(self._share(budget, group, groups, index), budget))

    def _share(
        self, budget: int, group: SequenceGroup, groups: list[SequenceGroup], behind: int
    ) -> int:
        """A long prompt leaves a token for each sequence behind it, so no stream stalls."""
        wanted, seq_slots = (
            sum(s.num_tokens_to_compute for s in group.sequences),
            group.num_seq_slots,
        )
        if wanted <= seq_slots:
            return seq_slots
        return max(budget - sum(each.num_seq_slots for each in groups[behind:]), seq_slots)

    def _make_room(self, step: Step, group: SequenceGroup) -> bool:
        """Preempts from the worst rank up. False if that reached the group itself."""
        needed = self.block_manager.blocks_to_grow(group.sequences)
        while needed > self.block_manager.pool.num_free:
            victim = self.running[-1]
            if victim.is_scored:
                victim.swapped = self.swap_space.swap_out(victim.sequences, step.swaps_out)
            self._counts.update(preemptions=1, swaps=int(victim.swapped is not None))
            self.requeue(victim)
            if victim is group:
                return False
        if needed:
            step.copies += self.block_manager.grow(group.sequences)
        return True

    def _admit_waiting(self, step: Step, belongs_here: Callable[[SequenceGroup], bool]) -> None:
        if not self._pacing.allows(step.id, len(self._queue), len(self.running)):
            return
        admitted, free_seq_slots = [], self.limits.max_num_seqs - self.num_seq_slots_taken
        blocks_set_aside = 0
        for group in self._queue:
            if not self._budget(step) or group.num_seq_slots > free_seq_slots:
                break
            if not belongs_here(group):
                continue
            claim = self.block_manager.claim(group.sequences, group.max_cached_tokens)
            needed = claim.num_blocks - claim.num_awaited
            if group.has_run:  # or it would come back only to be preempted by its next token
                needed += self.block_manager.blocks_for_next_tokens(group.sequences)
            if needed > self.block_manager.pool.num_free - blocks_set_aside:
                break  # no overtaking, or a large request would starve
            free_seq_slots -= group.num_seq_slots
            if claim.num_awaited:  # it keeps its room, and those behind it may pass
                blocks_set_aside += needed
            else:
                self._admit(step, group, claim)
                admitted.append(group)
        for group in admitted:
            self._queue.remove(group)

    def _admit(self, step: Step, group: SequenceGroup, claim: Claim) -> None:
        self.block_manager.allocate(group.sequences, claim)
        step.admitted[group.key] = group.sequences[0].num_computed_tokens
        if group.swapped and group.swapped.space is self.swap_space:
            self.swap_space.swap_in(group.swapped, group.sequences, step.swaps_in)
        group.discard_swapped()
        group.fingerprint = self.limits.fingerprint
        insort(self.running, group, key=by_sort_key)
        self._pacing.note_admission(step.id)
        if quarantine.is_suspect(group):
            self._suspects.append(group)  # it runs once this step has shown the worker alive
        else:
            self._schedule(step, group, self._budget(step))

    def _schedule(self, step: Step, group: SequenceGroup, budget: int) -> None:
        for sequence in group.sequences:
            if count := min(budget, sequence.num_tokens_to_compute):
                budget -= count
                step.add_chunk(group, sequence, count)
                if sequence.num_computed_tokens == len(sequence.tokens):
                    group.sample(sequence, step, self.block_manager)

    def _budget(self, step: Step) -> int:
        return self.limits.max_num_batched_tokens - step.num_tokens
