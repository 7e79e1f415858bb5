"""Expands a step's lengths and block tables into the arrays that the kernels read."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo_kernels.interface import Batch


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    # The copy makes an array that was read from a message writable and contiguous.
    return torch.from_numpy(array.copy()).to(device)


def make_batch(
    query_lens: NDArray[np.int32],
    context_lens: NDArray[np.int32],
    block_tables: NDArray[np.int32],
    block_size: int,
    device: torch.device,
) -> Batch:
    query_starts = _starts(query_lens)
    table_starts = _starts((context_lens + block_size - 1) // block_size)
    positions = np.arange(query_starts[-1], dtype=np.int32)
    positions += np.repeat(context_lens - query_starts[1:], query_lens)
    blocks = block_tables[np.repeat(table_starts[:-1], query_lens) + positions // block_size]
    slots = blocks.astype(np.int64) * block_size + positions % block_size
    return Batch(
        positions=upload(positions, device),
        slot_mapping=upload(slots, device),
        query_starts=upload(query_starts, device),
        table_starts=upload(table_starts, device),
        block_tables=upload(block_tables, device),
        max_query_len=int(query_lens.max()),
    )


def _starts(lengths: NDArray[Any]) -> NDArray[np.int32]:
    starts = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=starts[1:])
    return starts
