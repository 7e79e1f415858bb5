"""Expands a step's lengths and block tables into the arrays that the kernels read."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step
from octavo_kernels.interface import NO_SLOT, Batch, KVCache
from octavo_worker.execution.block_tables import ChunkTables
from octavo_worker.execution.staging import Tensors


class BatchArrays(NamedTuple):
    """A forward pass's inputs on the host: the token ids, and the fields of `Batch`.

    They are staged in this order. Among the steps of one CUDA graph, those before `block_tables`
    keep their sizes, and so its address stays too. A graph reads none of those after it.
    """

    token_ids: NDArray[np.int32]
    positions: NDArray[np.int32]
    rope_rows: NDArray[np.int32]
    adapter_slots: NDArray[np.int32]  # empty if no token has an adapter
    slot_mapping: NDArray[np.int64]
    plan: NDArray[np.int32]
    block_tables: NDArray[np.int32]
    query_starts: NDArray[np.int32]
    table_starts: NDArray[np.int32]

    def planned_by(self, cache: KVCache) -> "BatchArrays":
        return self._replace(plan=cache.plan(self.positions, self.query_starts, self.table_starts))


def batch_arrays(
    step: Step,
    tables: ChunkTables,
    block_size: int,
    *,
    num_groups: int = 1,
    long_rope_start: int = 0,
    padding: int = 0,
) -> BatchArrays:
    """All but the plan. `padding` adds that many tokens of no sequence, which write nowhere."""

    def padded(values: NDArray[Any], fill: int = 0) -> NDArray[Any]:
        if not padding:
            return values
        spare = np.full((*values.shape[:-1], padding), fill, values.dtype)
        return np.concatenate([values, spare], axis=-1)

    def of_tokens(of_chunks: list[int] | list[bool]) -> NDArray[np.int32]:
        return np.repeat(np.array(of_chunks, np.int32), query_lens)

    query_lens = wire.ints(step.query_lens)
    block_tables = np.asarray(tables.block_tables, np.int32)
    table_starts = np.asarray(tables.table_starts, np.int32)
    query_starts = np.zeros(len(query_lens) + 1, np.int32)
    np.cumsum(query_lens, out=query_starts[1:])
    positions = np.arange(query_starts[-1], dtype=np.int32)
    positions += np.repeat(wire.ints(step.context_lens) - query_starts[1:], query_lens)
    starts = np.repeat(table_starts.reshape(num_groups, -1), query_lens, axis=1)
    blocks = block_tables[starts + positions // block_size]
    slots = blocks.astype(np.int64) * block_size + positions % block_size
    rope_rows = positions
    if tables.uses_long_rope:
        rope_rows = positions + of_tokens(tables.uses_long_rope) * long_rope_start
    return BatchArrays(
        padded(wire.ints(step.token_ids)),
        padded(positions),
        padded(rope_rows),
        padded(of_tokens(tables.adapter_slots)) if tables.adapter_slots else positions[:0],
        padded(slots, NO_SLOT).flatten(),
        positions[:0],
        block_tables,
        query_starts,
        table_starts,
    )


def batch_of(staged: Tensors) -> Batch:
    """The kernels' view of staged `BatchArrays`."""
    tensors: dict[str, Any] = {n: staged[n] for n in BatchArrays._fields if n != "token_ids"}
    if not staged["adapter_slots"].shape[0]:
        tensors["adapter_slots"] = None
    return Batch(**tensors)
