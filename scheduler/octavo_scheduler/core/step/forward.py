"""A step's forward pass: a chunk of each of several sequences, with their new blocks."""

from array import array
from operator import eq
from typing import NamedTuple

import numpy as np

from octavo_common.protos import worker_pb2 as pb
from octavo_scheduler.core.batch.persistent_batch import Decodes, Ints
from octavo_scheduler.core.request.state import Sequence

_ONE = array("i", [1])


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, if they are not a decode."""

    sequence: Sequence
    epoch: int  # the sequence's, when the chunk was planned
    end: int  # the position after its last token
    scores: range  # the indexes of its prompt logprobs among the step's scores


class Forward:
    """The chunks of a step, end to end. The decodes come first."""

    def __init__(self, block_size: int, decodes: Decodes) -> None:
        self._block_size = block_size
        self._token_ids = array("i", decodes.token_ids)
        self._query_lens = _ONE * len(self._token_ids)
        self._context_lens = array("i", decodes.context_lens)
        self._sequence_ids = array("i", decodes.sequence_ids)
        self._written_blocks = array("i", decodes.written_blocks)
        self._new_tables: list[pb.NewBlockTable] = []
        self.chunks: list[Chunk] = []

    @property
    def num_tokens(self) -> int:
        return len(self._token_ids)

    def add_chunk(self, sequence: Sequence, count: int, scores: range) -> None:
        """Adds the sequence's next `count` uncomputed tokens, and counts them as computed."""
        start = sequence.num_computed
        end = sequence.num_computed = start + count
        if not sequence.is_on_worker:
            self.add_table(sequence, start)
        self._token_ids += sequence.tokens[start:end]
        if end > len(sequence.tokens):
            self._token_ids.append(sequence.last_token)
        self._query_lens.append(count)
        self._context_lens.append(end)
        self._sequence_ids.append(sequence.id)
        first, last = start // self._block_size, (end - 1) // self._block_size
        self._written_blocks.extend(sequence.block_table.entries(first, last + 1))
        self.chunks.append(Chunk(sequence, sequence.epoch, end, scores))

    def extend_chunk(self, sequence: Sequence, token: int) -> None:
        """Adds a forced or drafted token to the last chunk. The sequence must have room for it."""
        if sequence.num_computed % self._block_size == 0:
            self._written_blocks.extend(sequence.block_table.entries(-1))
        sequence.num_computed += 1
        self._token_ids.append(token)
        self._query_lens[-1] += 1
        self._context_lens[-1] += 1

    def add_table(self, sequence: Sequence, position: int) -> None:
        """Sends the blocks before a sequence's first chunk, except those that a sibling has."""
        blocks = sequence.block_table.entries(0, position // self._block_size)
        table = pb.NewBlockTable(
            sequence_id=sequence.id,
            adapter_slot=sequence.request.adapter_slot,
            position_offset=sequence.position_offset,
        )
        siblings = (sequence.parent, *sequence.request.sequences)
        if source := next((each for each in siblings if each and each.is_on_worker), None):
            known = source.block_table.entries(0, source.num_computed // self._block_size)
            table.source_id = source.id
            table.num_shared = [*map(eq, blocks, known), False].index(False)
        table.blocks = array("i", blocks[table.num_shared :]).tobytes()
        self._new_tables.append(table)
        sequence.is_on_worker, sequence.parent = True, None

    def writes(self, group: int, num_groups: int) -> tuple[Ints, Ints]:
        """Each block of one KV group that the step writes, and the first slot written there."""
        ends = np.array(self._context_lens)
        firsts, slots = np.divmod(ends - self._query_lens, self._block_size)
        counts = (ends - 1) // self._block_size + 1 - firsts
        first_slots = np.zeros(counts.sum(), np.int32)
        first_slots[counts.cumsum() - counts] = slots
        return np.array(self._written_blocks[group::num_groups]), first_slots

    def pack(self, message: pb.Step) -> None:
        message.token_ids = self._token_ids.tobytes()
        message.query_lens = self._query_lens.tobytes()
        message.context_lens = self._context_lens.tobytes()
        message.sequence_ids = self._sequence_ids.tobytes()
        message.written_blocks = self._written_blocks.tobytes()
        if self._new_tables:
            message.new_tables.extend(self._new_tables)
