"""Drafts by a small model, which the worker runs just before the step's forward pass."""

import numpy as np

from octavo_common import wire
from octavo_scheduler.core.limits import Limits, Speculation
from octavo_scheduler.core.sequence import Sequence
from octavo_scheduler.core.sequence_group import SequenceGroup
from octavo_scheduler.core.speculation.depth import StepCost
from octavo_scheduler.core.speculation.drafter import Draft, Drafter
from octavo_scheduler.core.step import Step

_FIRST_CHANCE = 0.7  # of each token, until the sequence's own acceptance is known
_LEAST_HORIZON = 8  # tokens


class ModelDrafter(Drafter):
    """Tells the worker what its draft model is to compute.

    The draft model runs only for sequences that are drafted for, so it costs a busy worker nothing.
    Each time, it first catches up on the tokens that it has missed: as a rule, only the last.
    """

    def __init__(self, limits: Limits, settings: Speculation) -> None:
        self._max_len = settings.draft_max_len
        self._budget = limits.max_num_batched_tokens
        self._cost = StepCost(settings.draft_step_seconds)
        self._cache = DraftCache(limits)
        self._next: list[tuple[Draft, int]] = []  # with the length that each catches up to

    def propose(self, group: SequenceGroup, sequence: Sequence, depth: int) -> Draft | None:
        length = len(sequence.tokens)
        if (depth := min(depth, self._max_len - length + 1)) <= 0:
            return None
        num_missed = length - 1 - self._cache.num_computed(sequence, length - 1)
        # Catching up must pay for itself over the rest of the answer. The longer an answer is
        # already, the longer it is likely to go on.
        horizon = min(sequence.max_len - length, _LEAST_HORIZON + 2 * (length - len(group.prompt)))
        setup = (self._cost(1 + num_missed) - self._cost(1)) / horizon
        return Draft(group, sequence, [0] * depth, [_FIRST_CHANCE] * depth, setup)

    def prepare(self, drafts: list[Draft]) -> None:
        """A sequence that cannot catch up within one step's budget gets nearer, with no draft."""
        self._next = []
        budget = self._budget
        for draft in drafts:
            length = len(draft.sequence.tokens)
            start = self._cache.num_computed(draft.sequence, length - 1)
            end = min(length, start + budget)
            budget -= end - start
            if end < length:
                draft.cut_to(0)
            self._next.append((draft, end))

    def complete(self, step: Step) -> None:
        self._cache.follow(step)
        scheduled = {sequence for _, sequence, _ in step.sampled} if self._next else set()
        for draft, end in self._next:
            sequence = draft.sequence
            # A sibling may just have caught up on the blocks that they share.
            if (
                sequence not in scheduled
                or (start := self._cache.num_computed(sequence, end)) == end
            ):
                continue
            depth = len(draft.tokens) if sequence in step.drafts else 0
            step.draft_input_ids += sequence.tokens[start:end]
            step.draft_chunks.append(
                wire.DraftChunk(sequence.id, end - start, end, draft.first_sample, depth)
            )
            self._cache.note_written(sequence, start, end + max(0, depth - 1))
        self._next = []


class DraftCache:
    """Which slots of the draft model's KV cache are valid.

    That cache has the block numbers of the target's first KV group, which has no window, and the
    worker copies and swaps both together. So one count for each block follows sharing, preemption
    and the prefix cache.
    """

    def __init__(self, limits: Limits) -> None:
        self._block_size = limits.block_size
        self._stride = len(limits.group_windows)
        # How many of each block's first slots hold the same tokens as the target's do.
        self._num_valid = np.zeros(limits.num_blocks, np.int32)
        self._num_valid_swapped = np.zeros(limits.num_swap_blocks, np.int32)

    def num_computed(self, sequence: Sequence, end: int) -> int:
        """How many of the sequence's first `end` tokens the draft model need not compute."""
        size = self._block_size
        counts = self._num_valid.take(
            sequence.block_table[: -(-end // size) * self._stride : self._stride]
        )
        (partial,) = np.nonzero(counts < size)
        return min(end, int(partial[0] * size + counts[partial[0]])) if len(partial) else end

    def follow(self, step: Step) -> None:
        """Applies a step's block moves, and forgets the slots that the target model writes."""
        valid = self._num_valid
        for block, swap_block in step.swaps_out:
            self._num_valid_swapped[swap_block] = valid[block]
        for swap_block, block in step.swaps_in:
            valid[block] = self._num_valid_swapped[swap_block]
        for source, target in step.copies:
            valid[target] = valid[source]
        written = iter(step.written_blocks[:: self._stride])
        for count, end in zip(step.query_lens, step.context_lens, strict=True):
            first, offset = divmod(end - count, self._block_size)
            block = next(written)
            valid[block] = min(valid[block], offset)
            for _ in range(first, (end - 1) // self._block_size):
                valid[next(written)] = 0

    def note_written(self, sequence: Sequence, start: int, end: int) -> None:
        size = self._block_size
        for index in range(start // size, -(-end // size)):
            block = sequence.block_table[index * self._stride]
            self._num_valid[block] = max(self._num_valid[block], min(size, end - index * size))
