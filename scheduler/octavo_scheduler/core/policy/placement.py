"""Decides whether the worker that is planning is the best place for a waiting request.

Requests are placed late: a worker looks down the shared queue, and leaves there what another would
start more cheaply. The cost is the tokens to compute for the request, plus the worker's load.
"""

from collections.abc import Collection

from octavo_scheduler.core.planner import Planner
from octavo_scheduler.core.sequence_group import SequenceGroup

# One more sequence to share a worker with weighs as much as this many prompt tokens.
_SEQ_SLOT_COST = 32


def places_for(group: SequenceGroup, planners: Collection[Planner]) -> list[Planner]:
    """A draining worker takes only an answer that has begun, and has nowhere else to go."""
    able = [planner for planner in planners if planner.could_hold(group)]
    staying = [planner for planner in able if not planner.is_draining]
    return staying or (able if group.has_run else [])


class Placement:
    """Serves one look down the queue."""

    def __init__(self, planner: Planner, planners: Collection[Planner]) -> None:
        self._planner, self._planners = planner, planners
        self._loads: dict[Planner, int] = {}  # with what this look has placed so far
        self._left_for: dict[Planner, tuple[int, int]] = {}  # the seats and blocks of that

    def belongs_here(self, group: SequenceGroup) -> bool:
        able = places_for(group, self._planners)
        if len(able) < 2:
            return self._planner in able
        # An answer that has begun keeps its numerics where it can, so that a move changes no bit.
        able = [p for p in able if p.limits.fingerprint == group.fingerprint] or able
        if self._planner not in able:
            return False
        best, least = self._planner, self._total(self._planner) + _work(self._planner, group)
        for rival in able:
            if rival is self._planner or rival.is_stalled or self._total(rival) >= least:
                continue
            cost = self._total(rival) + _work(rival, group)
            if cost < least and self._has_room(rival, group):
                best, least = rival, cost
        self._loads[best] = least + _SEQ_SLOT_COST * group.num_seq_slots
        if best is not self._planner:
            self._left_for[best] = self._needs(best, group)
        return best is self._planner

    def _total(self, planner: Planner) -> int:
        if planner not in self._loads:
            self._loads[planner] = _load(planner)
        return self._loads[planner]

    def _needs(self, planner: Planner, group: SequenceGroup) -> tuple[int, int]:
        seq_slots, blocks = self._left_for.get(planner, (0, 0))
        claim = planner.block_manager.claim(group.sequences, group.max_cached_tokens)
        return seq_slots + group.num_seq_slots, blocks + claim.num_blocks

    def _has_room(self, planner: Planner, group: SequenceGroup) -> bool:
        seq_slots, blocks = self._needs(planner, group)
        free_seq_slots = planner.limits.max_num_seqs - planner.num_seq_slots_taken
        return seq_slots <= free_seq_slots and blocks <= planner.block_manager.pool.num_free


def _load(planner: Planner) -> int:
    backlog = sum(s.num_tokens_to_compute for group in planner.running for s in group.sequences)
    return backlog + planner.num_tokens_in_flight + _SEQ_SLOT_COST * planner.num_seq_slots_taken


def _work(planner: Planner, group: SequenceGroup) -> int:
    if group.swapped and group.swapped.space is planner.swap_space:
        return 0
    sequence = group.sequences[0]
    return len(sequence.tokens) - min(
        planner.block_manager.cache.known(sequence), group.max_cached_tokens
    )
