"""Expands a step's lengths and block tables into the arrays that the kernels read."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step
from octavo_kernels.interface import NO_SLOT, Batch
from octavo_worker.execution.block_tables import ChunkTables
from octavo_worker.execution.staging import Tensors


class BatchArrays(NamedTuple):
    """A forward pass's inputs on the host: the token ids, and the fields of `Batch`.

    They are staged in this order. The size of `block_tables` alone varies among the steps of one
    CUDA graph, so it comes last, where it moves no other array.
    """

    token_ids: NDArray[np.int32]
    positions: NDArray[np.int32]
    rope_rows: NDArray[np.int32]
    adapter_slots: NDArray[np.int32]  # empty if no token has an adapter
    slot_mapping: NDArray[np.int64]
    query_starts: NDArray[np.int32]
    table_starts: NDArray[np.int32]
    block_tables: NDArray[np.int32]


def batch_arrays(
    step: Step,
    tables: ChunkTables,
    block_size: int,
    *,
    num_groups: int = 1,
    long_rope_start: int = 0,
    padding: int = 0,
) -> BatchArrays:
    """`padding` adds that many sequences of one token, which read block 0 and write nowhere."""

    def padded(values: ArrayLike, fill: int) -> NDArray[np.int32]:
        own = np.asarray(values, np.int32)
        if not padding:
            return own
        return np.concatenate([own, np.full((*own.shape[:-1], padding), fill, np.int32)], axis=-1)

    query_lens = padded(wire.ints(step.query_lens), 1)
    context_lens = padded(wire.ints(step.context_lens), 1)
    block_tables = padded(tables.block_tables, 0)
    table_starts = padded(np.reshape(tables.table_starts, (num_groups, -1)), len(block_tables) - 1)
    query_starts = _starts(query_lens)
    positions = np.arange(query_starts[-1], dtype=np.int32)
    positions += np.repeat(context_lens - query_starts[1:], query_lens)
    blocks = block_tables[np.repeat(table_starts, query_lens, axis=1) + positions // block_size]
    slots = blocks.astype(np.int64) * block_size + positions % block_size
    slots[:, len(positions) - padding :] = NO_SLOT
    rope_rows = positions
    if tables.uses_long_rope:
        offsets = padded(tables.uses_long_rope, 0) * long_rope_start
        rope_rows = positions + np.repeat(offsets, query_lens)
    adapter_slots = positions[:0]
    if tables.adapter_slots:
        adapter_slots = np.repeat(padded(tables.adapter_slots, 0), query_lens)
    return BatchArrays(
        padded(wire.ints(step.token_ids), 0),
        positions,
        rope_rows,
        adapter_slots,
        slots.flatten(),
        query_starts,
        table_starts.flatten(),
        block_tables,
    )


def batch_of(staged: Tensors, max_query_len: int) -> Batch:
    """The kernels' view of staged `BatchArrays`."""
    tensors: dict[str, Any] = {n: staged[n] for n in BatchArrays._fields if n != "token_ids"}
    if not staged["adapter_slots"].shape[0]:
        tensors["adapter_slots"] = None
    return Batch(**tensors, max_query_len=max_query_len)


def _starts(lengths: NDArray[Any]) -> NDArray[np.int32]:
    """Where each piece starts when they lie end to end, and then where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=starts[1:])
    return starts
