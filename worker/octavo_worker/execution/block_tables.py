"""The worker's copy of each sequence's block table. Only this file knows how entries are laid out.

As on the wire, a table has an entry for each KV group in turn, for each block of positions.
"""

from array import array
from typing import NamedTuple

from octavo_common.protos.worker_pb2 import NewBlockTable, Step
from octavo_worker.execution.states import State


class BlockTable(NamedTuple):
    """A sequence's blocks, and the settings that its keys and values are computed with."""

    entries: "array[int]"
    num_groups: int
    adapter_slot: int
    position_offset: int  # added to a position to give its row of the RoPE table
    state: State

    def blocks(self, group: int, first: int, last: int) -> "array[int]":
        """One KV group's blocks, from the table's `first` to its `last` inclusive."""
        entries, stride, _, _, _ = self
        return entries[first * stride + group : (last + 1) * stride : stride]


Chunk = tuple[BlockTable, int, int]  # a sequence, and the start and end of a range of its positions


class BlockTables:
    """Block tables by sequence id, kept between steps so that a step need only send the changes.

    The worker is not told when blocks behind a window are freed, because it never reads them.
    """

    def __init__(self, block_size: int, num_groups: int) -> None:
        self._block_size = block_size
        self._num_groups = num_groups
        self._tables: dict[int, BlockTable] = {}

    def __len__(self) -> int:
        return len(self._tables)

    def __getitem__(self, sequence_id: int) -> BlockTable:
        return self._tables[sequence_id]

    def update(self, step: Step) -> list[Chunk]:
        """Applies the step's changes, and returns its chunks."""
        tables, size, stride = self._tables, self._block_size, self._num_groups
        for sequence_id in array("i", step.released):
            tables.pop(sequence_id, None)
        # Iterating over a protobuf list ends in an exception, which is slow even if it is empty.
        new_tables = {new.sequence_id: new for new in step.new_tables} if step.new_tables else {}
        written = array("i", step.written_blocks)
        taken = 0
        chunks = []
        for sequence_id, query_len, end in zip(
            array("i", step.sequence_ids),
            array("i", step.query_lens),
            array("i", step.context_lens),
            strict=True,
        ):
            if sequence_id in new_tables:
                tables[sequence_id] = self._new_table(new_tables[sequence_id])
            table, start = tables[sequence_id], end - query_len
            first = start // size
            count = ((end - 1) // size + 1 - first) * stride
            table.entries[first * stride :] = written[taken : taken + count]
            taken += count
            chunks.append((table, start, end))
        for change in step.state_changes or ():
            tables[change.sequence_id].state.update(change)
        return chunks

    def _new_table(self, new: NewBlockTable) -> BlockTable:
        entries = array("i", new.blocks)
        if new.num_shared:
            entries[:0] = self._tables[new.source_id].entries[: new.num_shared]
        return BlockTable(entries, self._num_groups, new.adapter_slot, new.position_offset, State())
