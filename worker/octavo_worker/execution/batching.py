"""Expands a step's lengths and block tables into the arrays that the kernels read."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step
from octavo_kernels.interface import NO_SLOT, Batch
from octavo_worker.execution.staging import Arrays, Tensors


def batch_arrays(step: Step, block_size: int, padding: int = 0) -> Arrays:
    """With `padding` more sequences of one token, which read block 0 and write nowhere."""

    def padded(data: bytes, value: int) -> NDArray[np.int32]:
        return np.concatenate([wire.ints(data), np.full(padding, value, np.int32)])

    query_lens, context_lens = padded(step.query_lens, 1), padded(step.context_lens, 1)
    block_tables = padded(step.block_tables, 0)
    query_starts = _starts(query_lens)
    table_starts = _starts((context_lens + block_size - 1) // block_size)
    positions = np.arange(query_starts[-1], dtype=np.int32)
    positions += np.repeat(context_lens - query_starts[1:], query_lens)
    blocks = block_tables[np.repeat(table_starts[:-1], query_lens) + positions // block_size]
    slots = blocks.astype(np.int64) * block_size + positions % block_size
    slots[len(slots) - padding :] = NO_SLOT
    return {
        "token_ids": padded(step.token_ids, 0),
        "positions": positions,
        "slot_mapping": slots,
        "query_starts": query_starts,
        "table_starts": table_starts,
        "block_tables": block_tables,  # last: only its size varies within a graph's bucket
    }


def batch_of(tensors: Tensors, max_query_len: int) -> Batch:
    names = ("positions", "slot_mapping", "query_starts", "table_starts", "block_tables")
    return Batch(**{name: tensors[name] for name in names}, max_query_len=max_query_len)


def _starts(lengths: NDArray[Any]) -> NDArray[np.int32]:
    starts = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=starts[1:])
    return starts
