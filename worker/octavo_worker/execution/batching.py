"""Builds a forward pass's inputs from a step's chunks.

It mostly avoids numpy. On a CPU, each step's weights evict all code from the processor's caches,
and each distinct numpy function then costs more than these loops do for a small batch.
"""

from array import array
from collections.abc import Sequence

import numpy as np

from octavo_kernels.host_arrays import HostArray
from octavo_kernels.interface.cache import NO_SLOT, Batch, KVCache
from octavo_worker.device.staging import Tensors
from octavo_worker.execution.block_tables import Chunk
from octavo_worker.execution.states import state_records

# A CUDA graph reads only these. Among the steps of one graph, all except the last keep their sizes,
# so all keep their addresses in the staging buffer.
GRAPH_INPUTS = ("token_ids", *Batch._fields[: Batch._fields.index("block_tables") + 1])


def batch_arrays(
    cache: KVCache, token_ids: "array[int]", chunks: Sequence[Chunk], padding: int = 0
) -> dict[str, HostArray]:
    """Returns the token ids and then the fields of `Batch`, without those that would be None.

    `padding` adds that many tokens, which belong to no sequence and write to no slot.
    """
    zeros = array("i", bytes(4 * padding))
    positions, query_starts = array("i"), array("i", (0,))
    has_offsets = has_adapters = 0
    for table, start, end in chunks:
        if end - start == 1:
            positions.append(start)
        else:
            positions.fromlist([*range(start, end)])
        query_starts.append(len(positions))
        has_offsets |= table.position_offset
        has_adapters |= table.adapter_slot
    positions += zeros
    arrays: dict[str, HostArray] = {
        "token_ids": token_ids + zeros,
        "positions": positions,
        "rope_rows": positions,
    }
    if has_offsets:
        arrays["rope_rows"] = np.add(positions, _by_token(chunks, "position_offset") + zeros)
    if has_adapters:
        arrays["adapter_slots"] = _by_token(chunks, "adapter_slot") + zeros

    size = cache.block_size
    block_tables, table_starts, slots = array("i"), array("i"), array("l")
    for group, spec in enumerate(cache.shape.kv_groups):
        for table, start, end in chunks:
            first = spec.first_block(start, size)
            table_starts.append(len(block_tables) - first)
            block_tables += table.blocks(group, first, (end - 1) // size)
            if end - start == 1:
                slots.append(block_tables[-1] * size + start % size)
            else:
                whole: list[int] = []  # every slot of the blocks that the chunk writes to
                for block in block_tables[table_starts[-1] + start // size :]:
                    whole += range(block * size, (block + 1) * size)
                slots.fromlist(whole[start % size :][: end - start])
        slots.extend((NO_SLOT,) * padding)
    arrays["slot_mapping"] = slots
    if (plan := cache.plan(positions, query_starts, table_starts)) is not None:
        arrays["plan"] = plan
    if cache.state_blocks:
        states = [(table.state, start, end) for table, start, end in chunks]
        arrays["states"] = cache.plan_states(*state_records(states, block_tables), len(positions))
    arrays.update(block_tables=block_tables, query_starts=query_starts, table_starts=table_starts)
    return arrays


def batch_of(staged: Tensors) -> Batch:
    """The kernels' view of `batch_arrays`, once they are on the device."""
    return Batch._make(map(staged.get, Batch._fields))


def _by_token(chunks: Sequence[Chunk], setting: str) -> "array[int]":
    """Repeats a setting of each chunk's sequence for each of the chunk's tokens."""
    values = array("i")
    for table, start, end in chunks:
        values += array("i", (getattr(table, setting),)) * (end - start)
    return values
