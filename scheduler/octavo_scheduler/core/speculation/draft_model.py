"""Drafts by a small model, which the worker runs just before the step's forward pass."""

from typing import NamedTuple

import numpy as np

from octavo_common import wire
from octavo_common.integers import cdiv
from octavo_scheduler.core.limits import Limits, Speculation
from octavo_scheduler.core.request.draft import Draft
from octavo_scheduler.core.request.state import Sequence
from octavo_scheduler.core.speculation.depth import StepCost
from octavo_scheduler.core.speculation.drafter import Drafter
from octavo_scheduler.core.step.step import Step

_FIRST_CHANCE = 0.7  # of each token, until the sequence's own acceptance is known
_LEAST_HORIZON = 8  # tokens


class _CatchUp(NamedTuple):
    """How far the draft model is to compute a sequence in the step being planned."""

    sequence: Sequence
    end: int
    # The sequence as it was before that step.
    length: int
    last_token: int


class ModelDrafter(Drafter):
    """Tells the worker what its draft model is to compute.

    The draft model runs only for the sequences that get drafts, so it costs a busy worker nothing.
    Before each draft, it computes the tokens that it has missed. That is usually only the last one.
    """

    def __init__(self, limits: Limits, settings: Speculation) -> None:
        self._max_len = settings.draft_max_len
        self._budget = limits.max_num_batched_tokens
        self._cost = StepCost(settings.draft_step_seconds)
        self._cache = DraftCache(limits)
        self._catch_ups: list[_CatchUp] = []

    def propose(self, sequence: Sequence, depth: int) -> Draft | None:
        length = sequence.length
        if (depth := min(depth, self._max_len - length + 1)) <= 0:
            return None
        num_missed = length - 1 - self._cache.num_computed(sequence, length - 1)
        # Catching up must pay for itself over the rest of the answer. The longer an answer is
        # already, the longer it is likely to go on.
        num_generated = length - len(sequence.request.prompt)
        horizon = min(sequence.stop_len - length, _LEAST_HORIZON + 2 * num_generated)
        setup = (self._cost(1 + num_missed) - self._cost(1)) / horizon
        return Draft([0] * depth, [_FIRST_CHANCE] * depth, setup)

    def prepare(self, drafts: dict[Sequence, Draft]) -> None:
        """A sequence that cannot catch up within one step's budget gets nearer, with no draft."""
        self._catch_ups = []
        budget = self._budget
        for sequence, draft in drafts.items():
            length = sequence.length
            start = self._cache.num_computed(sequence, length - 1)
            end = min(length, start + budget)
            budget -= end - start
            if end < length:
                draft.cut_to(0)
            self._catch_ups.append(_CatchUp(sequence, end, length, sequence.last_token))

    def complete(self, step: Step) -> None:
        self._cache.follow(step)
        for sequence, end, length, last_token in self._catch_ups:
            if sequence.length <= length:  # the step has left it out
                continue
            # A sibling may just have caught up on the blocks that they share.
            if (start := self._cache.num_computed(sequence, end)) == end:
                continue
            token_ids = sequence.tokens[start:end]
            if end > len(sequence.tokens):
                token_ids.append(last_token)
            draft = sequence.draft or Draft([], [])
            depth = len(draft.tokens)
            chunk = wire.DraftChunk(sequence.id, end - start, end, draft.first_sample, depth)
            step.drafts.add_model_chunk(chunk, token_ids)
            self._cache.note_written(sequence, start, end + max(0, depth - 1))
        self._catch_ups = []


class DraftCache:
    """Tracks which slots of the draft model's KV cache are valid.

    That cache uses the block ids of the target's first KV group, which has full attention. The
    worker copies and swaps both caches together. One count for each block therefore stays right
    through sharing, preemption and prefix hits.
    """

    def __init__(self, limits: Limits) -> None:
        self._block_size = limits.block_size
        self._num_groups = len(limits.kv_groups)
        # How many of each block's first slots hold the same tokens as the target's slots.
        self._num_valid = np.zeros(limits.num_blocks, np.int32)
        self._num_valid_swapped = np.zeros(limits.num_swap_blocks, np.int32)

    def num_computed(self, sequence: Sequence, end: int) -> int:
        """How many of the sequence's first `end` tokens the draft model need not compute."""
        size = self._block_size
        counts = self._num_valid.take(sequence.block_table.groups[0][: cdiv(end, size)])
        (partial,) = np.nonzero(counts < size)
        return min(end, int(partial[0] * size + counts[partial[0]])) if len(partial) else end

    def follow(self, step: Step) -> None:
        """Applies a step's block moves, and invalidates the slots that the target model writes."""
        valid = self._num_valid
        for block, swap_block in step.moves.swaps_out:
            self._num_valid_swapped[swap_block] = valid[block]
        for swap_block, block in step.moves.swaps_in:
            valid[block] = self._num_valid_swapped[swap_block]
        for source, target in step.moves.copies:
            valid[target] = valid[source]
        blocks, first_slots = step.forward.writes(0, self._num_groups)
        valid[blocks] = np.minimum(valid[blocks], first_slots)

    def note_written(self, sequence: Sequence, start: int, end: int) -> None:
        size = self._block_size
        for index in range(start // size, cdiv(end, size)):
            block = sequence.block_table.groups[0][index]
            self._num_valid[block] = max(self._num_valid[block], min(size, end - index * size))
