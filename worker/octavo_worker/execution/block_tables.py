"""The worker's copy of each sequence's block table, and of how its keys are computed."""

from array import array
from typing import NamedTuple

from octavo_common.cache_specs import SlidingWindow
from octavo_common.protos.worker_pb2 import Step


class ChunkTables(NamedTuple):
    """What the worker has kept for a step's chunks. The first two are as in `Batch`."""

    block_tables: "array[int]"
    table_starts: "array[int]"
    # For each chunk. Each is empty if no chunk has any.
    adapter_slots: list[int]
    uses_long_rope: list[bool]


class BlockTables:
    """Block tables by sequence id, kept between steps so that a step need only send the changes.

    A table has an entry for each KV group in turn. The worker is not told when those behind a
    window are freed: it never reads them.
    """

    def __init__(self, block_size: int, group_windows: tuple[int, ...]) -> None:
        self._block_size = block_size
        self._windows = group_windows
        self._tables: dict[int, array[int]] = {}
        self._adapter_slots: dict[int, int] = {}
        self._long_rope: set[int] = set()

    def __len__(self) -> int:
        return len(self._tables)

    def update(self, step: Step) -> ChunkTables:
        """Applies the step's changes, and returns the tables of its chunks."""
        for sequence_id in array("i", step.released):
            self._tables.pop(sequence_id, None)
            self._adapter_slots.pop(sequence_id, None)
            self._long_rope.discard(sequence_id)
        new_tables = {new.sequence_id: new for new in step.new_tables}
        written = array("i", step.written_blocks)
        num_groups = len(self._windows)
        taken = 0
        chunks = _chunks(step)
        for sequence_id, query_len, context_len in chunks:
            if new := new_tables.get(sequence_id):
                source = self._tables[new.source_id] if new.num_shared else array("i")
                self._tables[sequence_id] = source[: new.num_shared] + array("i", new.blocks)
                if new.adapter_slot:
                    self._adapter_slots[sequence_id] = new.adapter_slot
                if new.position_offset:
                    self._long_rope.add(sequence_id)
            first = (context_len - query_len) // self._block_size
            count = ((context_len - 1) // self._block_size + 1 - first) * num_groups
            self._tables[sequence_id][first * num_groups :] = written[taken : taken + count]
            taken += count
        slots = [self._adapter_slots.get(each[0], 0) for each in chunks if self._adapter_slots]
        return self._joined(chunks, self._windows, slots if any(slots) else [])

    def for_draft_model(self, step: Step) -> ChunkTables:
        """The tables of a step that changes none: only the first group's, and with no adapter."""
        return self._joined(_chunks(step), self._windows[:1], [])

    def _joined(
        self, chunks: list[tuple[int, int, int]], windows: tuple[int, ...], slots: list[int]
    ) -> ChunkTables:
        size = self._block_size
        num_groups = len(self._windows)
        joined = array("i")
        starts = array("i")
        for group, window in enumerate(windows):
            for sequence_id, query_len, context_len in chunks:
                first = window and SlidingWindow(window).first_block(context_len - query_len, size)
                starts.append(len(joined) - first)
                end = -(-context_len // size) * num_groups
                joined += self._tables[sequence_id][first * num_groups + group : end : num_groups]
        long_rope = [each[0] in self._long_rope for each in chunks if self._long_rope]
        return ChunkTables(joined, starts, slots, long_rope)


def _chunks(step: Step) -> list[tuple[int, int, int]]:
    """Each chunk's sequence, its length, and its sequence's length."""
    columns = step.sequence_ids, step.query_lens, step.context_lens
    return list(zip(*(array("i", column) for column in columns), strict=True))
