"""The worker's copy of each sequence's block table."""

from array import array

import numpy as np
from numpy.typing import NDArray

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step


class BlockTables:
    """Block tables by sequence id, kept between steps so that a step need only send the changes."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._tables: dict[int, array[int]] = {}

    def __len__(self) -> int:
        return len(self._tables)

    def update(self, step: Step) -> NDArray[np.int32]:
        """Applies the step's changes, and returns the tables of its chunks, end to end."""
        for sequence_id in array("i", step.released):
            self._tables.pop(sequence_id, None)
        new_tables = {new.sequence_id: new for new in step.new_tables}
        written = array("i", step.written_blocks)
        joined = array("i")
        taken = 0
        sequence_ids = array("i", step.sequence_ids)
        lengths = array("i", step.query_lens), array("i", step.context_lens)
        for sequence_id, query_len, context_len in zip(sequence_ids, *lengths, strict=True):
            if new := new_tables.get(sequence_id):
                source = self._tables[new.source_id] if new.num_shared else array("i")
                self._tables[sequence_id] = source[: new.num_shared] + array("i", new.blocks)
            table = self._tables[sequence_id]
            first = (context_len - query_len) // self._block_size
            count = (context_len - 1) // self._block_size + 1 - first
            table[first:] = written[taken : taken + count]
            taken += count
            joined += table
        return wire.ints(joined.tobytes())

    def of(self, step: Step) -> NDArray[np.int32]:
        """The tables of a step's chunks, end to end, if the step changes none."""
        joined = array("i")
        chunks = zip(array("i", step.sequence_ids), array("i", step.context_lens), strict=True)
        for sequence_id, context_len in chunks:
            joined += self._tables[sequence_id][: -(-context_len // self._block_size)]
        return wire.ints(joined.tobytes())
