"""One worker's running sequences, each as a row of a few arrays."""

import heapq
from array import array
from collections import deque
from copy import copy
from itertools import compress, count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo_common import wire
from octavo_scheduler.core.batch.sample_table import SampleTable
from octavo_scheduler.core.batch.stop_tokens import StopTokens
from octavo_scheduler.core.kv.block_manager import BlockManager
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.request.state import NO_EPOCH, PROGRESS_FIELDS, Sequence
from octavo_scheduler.outputs import CoreOutputs

Rows = NDArray[np.intp]
Ints = NDArray[np.int32]

_NEVER = 2**31 - 1  # a free row's horizon, so that the row is not due
_epochs = count()  # shared by all workers, because a sequence may move while its step is in flight
_exhaust = deque[object](maxlen=0).extend  # runs an iterator to its end, in C


class Decodes(NamedTuple):
    """One token of each of several rows, as the fields of worker.proto's `Step`."""

    token_ids: bytes
    context_lens: bytes
    sequence_ids: bytes
    written_blocks: bytes


class Lineup(NamedTuple):
    """Whose token each sample of a step is. Successive steps with the same rows share a lineup."""

    rows: Rows
    epochs: Ints  # of those rows, when the step was planned
    streams: Ints
    tokens: list["array[int]"]  # each row's confirmed tokens
    records: NDArray[np.void]  # a `wire.Sample` for each row; every step rewrites the draws


class PersistentBatch:
    """Advances all decodes at once, and says which rows have an event that needs their objects.

    Each row has two thresholds. While its length is below its horizon, the row is steady: it has a
    block and a draw for its next token, and its task has nothing to add to a sample. While a
    sample's position is below the row's watch, the token is only appended, unless it may be a stop.
    """

    def __init__(self, limits: Limits) -> None:
        size = limits.max_num_seqs
        self._block_size = limits.block_size
        self.blocks = BlockManager(limits)
        self.samples = SampleTable(size)
        self.sequences: dict[int, Sequence] = {}  # by row
        self.released: list[int] = []  # the ids of removed sequences, until a step reports them
        self._progress = np.zeros((len(PROGRESS_FIELDS), size), np.int32)
        self._lengths, self._num_computed, self._input_tokens, self.epochs = self._progress
        self._horizons, self._watches, self._ids, self._streams = np.zeros((4, size), np.int32)
        self._horizons[:] = _NEVER
        self._task_horizons = [0] * size  # what each horizon would be, given blocks and draws
        self._is_taken = np.zeros(size, np.bool_)
        self._last_blocks = np.zeros((size, len(limits.kv_groups)), np.int32)
        self._tokens = np.empty(size, object)  # each sequence's own array
        self._stop_tokens = StopTokens()
        self._placeholders = np.array([wire.pending_token(i) for i in range(size)], np.int32)
        self._free_rows = list(range(size))  # a heap
        self._next_ids = count()
        self._lineup: Lineup | None = None  # the last one, until any row's epoch changes
        self._lineup_key: object = None

    # One sequence at a time.

    def add(self, sequence: Sequence) -> None:
        """Gives a row and an id to a sequence that has just been given its blocks."""
        row = sequence.row = heapq.heappop(self._free_rows)
        self._ids[row] = sequence.id = next(self._next_ids) % 2**31
        self._progress[:, row] = sequence.progress
        sequence.progress = self._progress[:, row].data
        self._start_epoch(row)
        self._is_taken[row] = True
        self._streams[row] = sequence.request.streams[sequence.choice]
        self._tokens[row] = sequence.tokens
        self.sequences[row] = sequence
        self.samples.add(sequence)
        self._stop_tokens.add(sequence.request.params.stop_ids)

    def fork(self, parent: Sequence, choice: int) -> Sequence:
        """Adds a copy of the sequence that shares all of its blocks."""
        child = copy(parent)
        child.choice, child.parent, child.is_on_worker = choice, parent, False
        child.tokens, child.hashes = parent.tokens[:], parent.hashes[:]
        child.block_table = self.blocks.fork(parent)
        child.num_charged = len(child.tokens)
        self.add(child)
        return child

    def remove(self, sequence: Sequence) -> None:
        """Frees the sequence's row and blocks. Its results that are in flight will be ignored."""
        row = sequence.row
        self._catch_up(sequence)
        self.blocks.free(sequence)
        self.released.append(sequence.id)
        self._stop_tokens.remove(sequence.request.params.stop_ids)
        self.epochs[row], self._horizons[row], self._is_taken[row] = NO_EPOCH, _NEVER, False
        self._tokens[row] = self._lineup = None
        del self.sequences[row]
        heapq.heappush(self._free_rows, row)
        sequence.reset()

    def roll_back(self, sequence: Sequence) -> None:
        """Drops the sequence's pending tokens, with any blocks that held only those."""
        sequence.drop_pending()
        self.blocks.roll_back(sequence)
        self._start_epoch(sequence.row)

    def prepare_decode(self, sequence: Sequence, horizon: int) -> None:
        """Readies a due row for the next `decode`. It then stays steady below `horizon`."""
        self._input_tokens[sequence.row] = sequence.last_token
        self._task_horizons[sequence.row] = horizon
        self._renew(sequence, sequence.length)

    def interrupt(self, sequence: Sequence) -> None:
        """Makes the row due, so that the next step does not simply decode it."""
        self._horizons[sequence.row] = self._task_horizons[sequence.row] = 0

    def note_event(self, sequence: Sequence, watch: int) -> None:
        """Catches up on a row whose next sample has arrived, before that token is confirmed.

        The row's next event is at the position `watch` at the latest.
        """
        self.blocks.prefix_cache.publish(sequence, len(sequence.tokens))
        self._charge(sequence)
        self._watches[sequence.row] = watch

    # All rows at once.

    def sequence_of(self, lineup: Lineup, index: int) -> Sequence | None:
        """A sample's sequence, or None if the sample's pending token has been dropped."""
        sequence = self.sequences.get(lineup.rows.item(index))
        return sequence if sequence and sequence.epoch == lineup.epochs.item(index) else None

    def steady_rows(self) -> Rows:
        rows: Rows = ((self._lengths < self._horizons) & self._is_taken).nonzero()[0]
        return rows

    def due_sequences(self) -> list[Sequence]:
        """The sequences that are not steady. One that only lacks a block or draws gets them."""
        due = []
        for row in (self._lengths >= self._horizons).nonzero()[0].tolist():
            sequence, length = self.sequences[row], self._lengths.item(row)
            if length < self._task_horizons[row] and self.blocks.try_advance(sequence):
                self._renew(sequence, length)
            else:
                due.append(sequence)
        return due

    def decode(self, rows: Rows) -> tuple[Decodes, Ints]:
        """Counts each row's last token as computed, and appends a pending token.

        Also returns the positions of the pending tokens.

        The rows must be the step's first chunks, and have the step's first samples. A steady row
        must be in every step, because its input is the placeholder of the previous step's sample.
        """
        lengths = self._lengths[rows]
        decodes = Decodes(
            self._input_tokens[rows].tobytes(),
            lengths.tobytes(),
            self._ids[rows].tobytes(),
            self._last_blocks.take(rows, 0).tobytes(),
        )
        self._num_computed[rows] = lengths
        self._lengths[rows] = lengths + 1
        self._input_tokens[rows] = self._placeholders[: len(rows)]
        return decodes, lengths

    def line_up(self, rows: Rows, last_token_rows: tuple[int, ...]) -> Lineup:
        """A step's samples. Decode `i` reads token row `i`; later samples, `last_token_rows`."""
        key = rows.tobytes(), last_token_rows
        if not self._lineup or key != self._lineup_key:
            records = self.samples.records.take(rows)
            records["row"] = [*range(len(rows) - len(last_token_rows)), *last_token_rows]
            tokens = self._tokens[rows].tolist()
            self._lineup = Lineup(rows, self.epochs[rows], self._streams[rows], tokens, records)
            self._lineup_key = key
        return self._lineup

    def confirm(
        self,
        lineup: Lineup,
        positions: Ints,
        tokens: list[int],
        drafted: list[int],
        outputs: CoreOutputs,
    ) -> list[int]:
        """Appends and reports each sampled token that has no event. Returns the others' indexes."""
        rows, epochs, streams, targets, _ = lineup
        is_event = positions >= self._watches[rows]
        if lineup is not self._lineup:
            is_event |= epochs != self.epochs[rows]
        if more := self._stop_tokens.find(tokens) + drafted:
            is_event[more] = True
        events: list[int] = is_event.nonzero()[0].tolist()
        if events:
            is_usual = (~is_event).tobytes()
            targets, tokens = [*compress(targets, is_usual)], [*compress(tokens, is_usual)]
            streams = streams[~is_event]
        _exhaust(map(array.append, targets, tokens))
        outputs.add_tokens(streams.tobytes(), tokens)
        return events

    def _renew(self, sequence: Sequence, length: int) -> None:
        """Sets the row's horizon, which is at the latest where its last block is full.

        When the row needs a new window of draws, it also publishes its blocks and pays its tokens.
        """
        row, groups = sequence.row, sequence.block_table.groups
        horizon = min(self._task_horizons[row], len(groups[0]) * self._block_size + 1)
        if self.samples.cover(row, length, horizon):  # about once in 64 tokens
            horizon = min(horizon, self.samples.window_ends[row])
            self._catch_up(sequence)
        self._horizons[row] = horizon
        for group, blocks in enumerate(groups):
            self._last_blocks[row, group] = blocks[-1]

    def _catch_up(self, sequence: Sequence) -> None:
        """Publishes the blocks, and charges for the tokens, since the row's last event."""
        if self._watches[sequence.row]:  # or else no token has come since then
            self.blocks.prefix_cache.publish(sequence, len(sequence.tokens) - 1)
        self._charge(sequence)

    def _start_epoch(self, row: int) -> None:
        self._lineup = None
        self.epochs[row] = next(_epochs) % 2**31
        self._horizons[row] = self._task_horizons[row] = self._watches[row] = 0

    def _charge(self, sequence: Sequence) -> None:
        sequence.request.account.charge(len(sequence.tokens) - sequence.num_charged)
        sequence.num_charged = len(sequence.tokens)
