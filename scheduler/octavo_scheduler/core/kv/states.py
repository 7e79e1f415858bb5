"""The recurrent states of one worker's sequences."""

from array import array
from collections import Counter
from dataclasses import replace

from octavo_common.protos import worker_pb2 as pb
from octavo_scheduler.core.kv.block_pool import BlockPool, Moves
from octavo_scheduler.core.kv.kinds.manager import Prefill
from octavo_scheduler.core.kv.snapshots import Snapshots
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.request.recurrent_state import RecurrentState
from octavo_scheduler.core.request.state import Sequence


class StateManager:
    """Gives each sequence a state, which is a bundle of blocks that every chunk changes in place.

    A state cannot forget a token. So a chunk commits only the tokens that cannot be dropped, and
    the state lags behind the others until the next chunk, which replays those that were kept.
    """

    def __init__(self, pool: BlockPool, limits: Limits) -> None:
        self._pool = pool
        self._block_size = limits.block_size
        self.size = limits.state_blocks
        self.snapshots = Snapshots(pool, limits)

    def pin_hit(self, prefill: Prefill) -> tuple[bytes, int] | None:
        """The key and the bundle of the snapshot that all the sequences start from, if any."""
        _, hashes, hits, _ = prefill.starts[0]
        return self.snapshots.pin(hashes[len(hits) - 1]) if len(hits) else None

    def allocate(self, prefill: Prefill, hit: tuple[bytes, int] | None, copies: Moves) -> None:
        """A sequence that skips a sibling's blocks waits for that sibling to write its state.

        If the pool cannot hold both a snapshot and its copy, the snapshot itself becomes the state.
        """
        pool = self._pool
        for sequence, hashes, hits, num_skipped in prefill.starts:
            is_claimed = hit and pool.num_free < self.size
            bundle = self.snapshots.claim(hit[1]) if hit and is_claimed else self._new_bundle()
            state = sequence.state = RecurrentState(bundle, num_passed=num_skipped)
            if num_skipped > len(hits) and not prefill.is_swapped:
                writer = prefill.writers[hashes[num_skipped - 1]].state
                assert writer
                state.is_awaited = True
                writer.heirs.append((num_skipped * self._block_size, state))
            elif hit and not is_claimed:
                state.snapshots = hit[:1]
                copies += zip(pool.bundles[hit[1]], pool.bundles[bundle], strict=True)

    def plan_growth(self, sequences: list[Sequence]) -> list[Sequence]:
        """The sequences that need a copy of a shared state. The last holder keeps the original."""
        copying = []
        num_copies = Counter[int]()
        for sequence in sequences:
            assert sequence.state
            bundle = sequence.state.bundle
            if num_copies[bundle] + 1 < self._pool.ref_counts[bundle]:
                num_copies[bundle] += 1
                copying.append(sequence)
        return copying

    def copy(self, sequence: Sequence, copies: Moves) -> None:
        pool, shared = self._pool, sequence.state
        assert shared
        sequence.state = own = replace(shared, bundle=self._new_bundle(), sent_to=None)
        copies += zip(pool.bundles[shared.bundle], pool.bundles[own.bundle], strict=True)
        pool.free([shared.bundle])

    def fork(self, parent: Sequence) -> None:
        """The child's copy of the parent's attributes shares the state."""
        assert parent.state
        self._pool.share([parent.state.bundle])

    def free(self, sequence: Sequence) -> None:
        assert sequence.state
        sequence.state.is_awaited = False
        self.snapshots.refresh(sequence.state)
        self._pool.free([sequence.state.bundle])

    def advance(self, sequence: Sequence, start: int, num_unsure: int) -> pb.StateChange | None:
        """Takes a state through its sequence's chunk. Returns what the worker must be told, if any.

        The chunk's last `num_unsure` tokens may be dropped.
        """
        state, end = sequence.state, sequence.num_computed
        assert state
        position = start if state.position is None else state.position
        commit = max(position, end - num_unsure)
        state.position = None if commit == end else commit
        saves = self.snapshots.take(sequence, state, position, commit)
        for stop, heir in state.heirs:
            if heir.is_awaited and stop <= commit:
                heir.is_awaited = False
                saves.append((stop, heir.bundle))
        state.heirs = [each for each in state.heirs if each[1].is_awaited]
        is_new, state.sent_to = state.sent_to != sequence.id, sequence.id
        if not (is_new or saves) and (position, commit) == (start, end):
            return None
        return pb.StateChange(
            sequence_id=sequence.id,
            blocks=self._packed(state.bundle) if is_new else b"",
            position=position,
            commit=commit,
            snapshots=[
                pb.Snapshot(position=at, blocks=self._packed(to)) for at, to in sorted(saves)
            ],
        )

    def _new_bundle(self) -> int:
        return self._pool.allocate_bundle(self.size)

    def _packed(self, bundle: int) -> bytes:
        return array("i", self._pool.bundles[bundle]).tobytes()
