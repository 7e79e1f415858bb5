"""Expands a step's lengths and block tables into the arrays that the kernels read."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step
from octavo_kernels.interface import NO_SLOT, Batch
from octavo_worker.execution.staging import Tensors


class BatchArrays(NamedTuple):
    """A forward pass's inputs on the host: the token ids, and the fields of `Batch`.

    They are staged in this order. The size of `block_tables` alone varies among the steps of one
    CUDA graph, so it comes last, where it moves no other array.
    """

    token_ids: NDArray[np.int32]
    positions: NDArray[np.int32]
    slot_mapping: NDArray[np.int64]
    query_starts: NDArray[np.int32]
    table_starts: NDArray[np.int32]
    block_tables: NDArray[np.int32]


def batch_arrays(
    step: Step, block_tables: NDArray[np.int32], block_size: int, padding: int = 0
) -> BatchArrays:
    """`padding` adds that many sequences of one token, which read block 0 and write nowhere."""

    def padded(values: NDArray[np.int32], fill: int) -> NDArray[np.int32]:
        return np.concatenate([values, np.full(padding, fill, np.int32)]) if padding else values

    query_lens = padded(wire.ints(step.query_lens), 1)
    context_lens = padded(wire.ints(step.context_lens), 1)
    block_tables = padded(block_tables, 0)
    query_starts = _starts(query_lens)
    table_starts = _starts((context_lens + block_size - 1) // block_size)
    positions = np.arange(query_starts[-1], dtype=np.int32)
    positions += np.repeat(context_lens - query_starts[1:], query_lens)
    blocks = block_tables[np.repeat(table_starts[:-1], query_lens) + positions // block_size]
    slots = blocks.astype(np.int64) * block_size + positions % block_size
    slots[len(slots) - padding :] = NO_SLOT
    token_ids = padded(wire.ints(step.token_ids), 0)
    return BatchArrays(token_ids, positions, slots, query_starts, table_starts, block_tables)


def batch_of(staged: Tensors, max_query_len: int) -> Batch:
    """The kernels' view of staged `BatchArrays`."""
    tensors = {name: staged[name] for name in BatchArrays._fields if name != "token_ids"}
    return Batch(**tensors, max_query_len=max_query_len)


def _starts(lengths: NDArray[Any]) -> NDArray[np.int32]:
    """Where each piece starts when they lie end to end, and then where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=starts[1:])
    return starts
