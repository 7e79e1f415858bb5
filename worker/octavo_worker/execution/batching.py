"""Expands a step's lengths and block tables into the arrays that the kernels read."""

from array import array
from typing import NamedTuple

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
    """`padding` adds that many sequences of one token, which read block 0 and write nowhere.

    This is a plain loop, because numpy's operators are slow when a step has just evicted them from
    the processor's caches.
    """
    tables = block_tables.data
    positions = array("i")
    slots = array("q")
    query_starts = array("i", [0])
    table_starts = array("i", [0])
    for query_len, end in zip(
        array("i", step.query_lens), array("i", step.context_lens), strict=True
    ):
        table = table_starts[-1]
        for position in range(end - query_len, end):
            positions.append(position)
            slots.append(
                tables[table + position // block_size] * block_size + position % block_size
            )
        query_starts.append(len(positions))
        table_starts.append(table + (end + block_size - 1) // block_size)
    for _ in range(padding):
        positions.append(0)
        slots.append(NO_SLOT)
        query_starts.append(len(positions))
        table_starts.append(table_starts[-1] + 1)
    zeros = bytes(4 * padding)
    return BatchArrays(
        wire.ints(step.token_ids + zeros),
        np.frombuffer(positions, np.int32),
        np.frombuffer(slots, np.int64),
        np.frombuffer(query_starts, np.int32),
        np.frombuffer(table_starts, np.int32),
        wire.ints(tables.tobytes() + zeros),
    )


def batch_of(staged: Tensors, max_query_len: int) -> Batch:
    """The kernels' view of staged `BatchArrays`."""
    tensors = {name: staged[name] for name in BatchArrays._fields if name != "token_ids"}
    return Batch(**tensors, max_query_len=max_query_len)
