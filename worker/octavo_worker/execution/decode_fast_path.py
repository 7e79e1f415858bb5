"""Runs a CPU's small decode steps with as little Python as possible.

The weights stream through the processor's caches and evict the interpreter, so each line between
two steps is slow. A step of a few rows is short enough for that to show. This path calls the same
kernels as the general one, and gives the same bits.
"""

from array import array
from dataclasses import fields

import numpy as np
from torch import Tensor

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step
from octavo_kernels.host_arrays import array_of, tensor_of
from octavo_kernels.interface import Backend, Batch, KVCache, Sampling
from octavo_worker.execution.block_tables import ChunkTables
from octavo_worker.execution.staging import resolved_on_host
from octavo_worker.models.base import Model

_MAX_ROWS = 32  # a recording keeps the memory of its logits
# The fields of `Step` that this path reads, or that are applied before it runs. Any other,
# such as a swap or one that is added later, rules the path out.
_HANDLED_FIELDS = {
    "id",
    "token_ids",
    "query_lens",
    "context_lens",
    "sequence_ids",
    "written_blocks",
    "released",
    "new_tables",
    "new_logit_edits",
    "samples",
    "masked_samples",
    "masks",
    "accepted_tokens",
    "draft_chunks",
    "draft_input_ids",
    "adapter_piece",
}


class DecodeInputs:
    """The tensors of a step of one shape, which the next such step refills."""

    def __init__(self, rows: int, tables: ChunkTables) -> None:
        def ints(count: int) -> Tensor:
            return tensor_of(np.empty(count, np.int32))

        self.shape = _shape(rows, tables)
        self.wants_logprobs = False
        self.token_ids = ints(rows)
        self.batch = Batch(
            positions=ints(rows),
            rope_rows=ints(rows),
            adapter_slots=ints(rows) if tables.adapter_slots else None,
            slot_mapping=tensor_of(np.empty(len(tables.table_starts), np.int64)),
            query_starts=tensor_of(np.arange(rows + 1, dtype=np.int32)),
            table_starts=ints(len(tables.table_starts)),
            block_tables=ints(len(tables.block_tables)),
            plan=ints(0),
        )
        settings = {f.name: np.empty(rows, wire.SAMPLE[f.name]) for f in fields(Sampling)}
        self.sampling = Sampling(**{name: tensor_of(each) for name, each in settings.items()})
        self._settings = [
            (wire.Sample._fields.index(name), each.data) for name, each in settings.items()
        ]

    def fill(
        self,
        step: Step,
        tables: ChunkTables,
        block_size: int,
        long_rope_start: int,
        last_tokens: Tensor,
    ) -> None:
        # Through memoryviews, which run far less code than numpy's indexing.
        batch = self.batch
        token_ids = array_of(self.token_ids).data
        positions = array_of(batch.positions).data
        rope_rows = array_of(batch.rope_rows).data
        slots = array_of(batch.slot_mapping).data
        array_of(batch.table_starts).data[:] = tables.table_starts
        array_of(batch.block_tables).data[:] = tables.block_tables
        if batch.adapter_slots is not None:
            array_of(batch.adapter_slots).data[:] = array("i", tables.adapter_slots)
        tokens = resolved_on_host(array("i", step.token_ids), last_tokens)
        context_lens = array("i", step.context_lens)
        samples = list(wire.SAMPLE_STRUCT.iter_unpack(step.samples))
        self.wants_logprobs = any(top != wire.NO_LOGPROBS for *_, top in samples)
        for row, sample in enumerate(samples):
            token_ids[row] = tokens[row]
            positions[row] = rope_rows[row] = context_lens[row] - 1
            for field, values in self._settings:
                values[row] = sample[field]
        for row, is_long in enumerate(tables.uses_long_rope):
            rope_rows[row] += long_rope_start * is_long
        for index, start in enumerate(tables.table_starts):
            block, offset = divmod(positions[index % len(samples)], block_size)
            slots[index] = tables.block_tables[start + block] * block_size + offset


def _shape(rows: int, tables: ChunkTables) -> tuple[int, int, bool]:
    return rows, len(tables.block_tables), bool(tables.adapter_slots)


class DecodeFastPath:
    """Computes a small decode step's logits. The forward pass and the head are one recording."""

    def __init__(self, backend: Backend, model: Model, cache: KVCache, block_size: int) -> None:
        self._block_size = block_size
        self._long_rope_start = model.long_rope_start
        self._inputs: DecodeInputs | None = None
        self.logits = backend.compile(
            lambda *inputs: model.head(model.forward(*inputs)).float(), cache
        )

    def takes(self, step: Step) -> bool:
        """Whether the step has a few chunks of one token, and samples each once, in order."""
        rows = len(array("i", step.query_lens))
        if not 0 < rows <= _MAX_ROWS or len(array("i", step.token_ids)) != rows:
            return False
        sampled = [row for row, *_ in wire.SAMPLE_STRUCT.iter_unpack(step.samples)]
        return sampled == list(range(rows)) and all(
            field.name in _HANDLED_FIELDS for field, _ in step.ListFields()
        )

    def inputs(self, step: Step, tables: ChunkTables, last_tokens: Tensor) -> DecodeInputs:
        """Valid until the next call. `last_tokens` are those that the step before sampled."""
        rows = len(array("i", step.query_lens))
        if not self._inputs or self._inputs.shape != _shape(rows, tables):
            self._inputs = DecodeInputs(rows, tables)
        self._inputs.fill(step, tables, self._block_size, self._long_rope_start, last_tokens)
        return self._inputs
