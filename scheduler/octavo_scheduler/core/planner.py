"""Plans one worker's steps.

There are no prefill and decode phases. A sequence has tokens, some of them computed, and each step
spends a budget of tokens on closing those gaps: running sequences first, then newcomers.
"""

from bisect import insort
from collections import deque
from dataclasses import dataclass

from octavo_common.protos.worker_pb2 import StepResult
from octavo_scheduler.core.blocks import BlockPool
from octavo_scheduler.core.events import Token
from octavo_scheduler.core.queue import WaitingQueue, by_rank
from octavo_scheduler.core.sequence import Sequence
from octavo_scheduler.core.step import Step


@dataclass(frozen=True)
class Limits:
    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    steps_in_flight: int  # 1 or 2: a pending token can name only the step just before

    @property
    def max_len(self) -> int:
        return self.num_blocks * self.block_size


class Planner:
    def __init__(self, limits: Limits, queue: WaitingQueue) -> None:
        self.limits, self._queue = limits, queue
        self.pool = BlockPool(limits.num_blocks, limits.block_size)
        self.running: list[Sequence] = []  # best rank first
        self.in_flight: deque[Step] = deque()
        self.num_steps = self.num_preemptions = 0

    def plan(self) -> Step | None:
        """The next step, if there is room for one and anything to do."""
        if len(self.in_flight) >= self.limits.steps_in_flight:
            return None
        step = Step(self.num_steps + len(self.in_flight), self.limits.block_size)
        preemptions = self.num_preemptions
        self._continue_running(step)
        if self.num_preemptions == preemptions:  # else blocks are too short for a newcomer
            self._admit_waiting(step)
        if not step.num_tokens:
            return None
        self.in_flight.append(step)
        return step

    def apply(self, result: StepResult) -> list[Token]:
        """Takes the result of the oldest step in flight."""
        self.num_steps += 1
        events = []
        for sequence, token, logprobs in self.in_flight.popleft().read(result):
            finish = sequence.confirm_token(token)
            events.append(Token(sequence.key, token, logprobs, finish))
            if finish:
                self.release(sequence)
        return events

    def release(self, sequence: Sequence) -> None:
        """Frees the blocks at once, even if a step in flight writes them: steps run in order."""
        self.running.remove(sequence)
        self.pool.release(sequence.block_table)
        sequence.forget_progress()

    def requeue(self, sequence: Sequence) -> None:
        self.release(sequence)
        self._queue.add(sequence)

    def _continue_running(self, step: Step) -> None:
        # Preemption only shortens the list from its end, so what the step holds is never taken.
        for index, sequence in enumerate(self.running):
            if not (budget := self._budget(step)):
                break
            if sequence.num_tokens_to_compute and self._make_room(sequence):
                # A long prompt leaves a token for each sequence behind it, so no stream stalls.
                share = max(1, budget - (len(self.running) - index - 1))
                self._schedule(step, sequence, share)

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempts from the worst rank up. False if that reached the sequence itself."""
        while self._blocks_missing(sequence) > self.pool.num_free:
            victim = self.running[-1]
            self.requeue(victim)
            self.num_preemptions += 1
            if victim is sequence:
                return False
        return True

    def _admit_waiting(self, step: Step) -> None:
        admitted = []
        for sequence in self._queue:
            if not self._budget(step) or len(self.running) >= self.limits.max_num_seqs:
                break
            if sequence.max_len > self.limits.max_len:
                continue  # it waits for a larger worker
            if self._blocks_missing(sequence) > self.pool.num_free:
                break  # first come, first served
            insort(self.running, sequence, key=by_rank)
            self._schedule(step, sequence, self._budget(step))
            admitted.append(sequence)
        for sequence in admitted:
            self._queue.remove(sequence)
            step.admitted.append(sequence.key)

    def _schedule(self, step: Step, sequence: Sequence, budget: int) -> None:
        # Blocks for all known tokens, not only this chunk's, so half a prompt is never stranded.
        for _ in range(self._blocks_missing(sequence)):
            sequence.block_table.append(self.pool.take())
        step.add_chunk(sequence, min(budget, sequence.num_tokens_to_compute))

    def _blocks_missing(self, sequence: Sequence) -> int:
        return self.pool.blocks_for(len(sequence.tokens)) - len(sequence.block_table)

    def _budget(self, step: Step) -> int:
        return self.limits.max_num_batched_tokens - step.num_tokens
