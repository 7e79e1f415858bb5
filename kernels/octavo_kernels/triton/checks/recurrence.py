"""The check of the gated delta rule."""

from array import array
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.cache import Batch, CacheShape
from octavo_kernels.interface.recurrence import DeltaLayer, Save, StateChunk
from octavo_kernels.triton.checks.comparison import Comparison

_LENGTH = 7
_SNAPSHOT = 2  # the position of one
_LAGGING = 4  # the position at which the matrices stay, one token behind the first chunk's end


def check_recurrence(
    compare: Comparison, shape: CacheShape, layer: DeltaLayer, block_size: int
) -> None:
    """Runs the start of a sequence. The rest runs from a lagging state, and from a snapshot."""
    assert shape.state
    state = shape.state._replace(num_layers=1)
    shape = replace(shape, state=state)
    layer = replace(layer, index=0)
    last, sizes = state.num_key_heads - 1, state.part_sizes
    width = max(
        start + last * step + n for (start, step), n in zip(layer.parts, sizes, strict=True)
    )
    inputs = compare.random(_LENGTH, width)
    count = compare.backend.block_layout(shape, block_size).state_blocks
    tables = compare.ints(np.random.default_rng(0).permutation(2 * count))
    end = _LAGGING + 1
    first = [StateChunk(0, 0, end, 0, 0, 0, 2)], [Save(_SNAPSHOT, count), Save(_LAGGING, 0)]
    second = [
        StateChunk(0, end, _LENGTH, 0, _LAGGING, 0, 1),
        StateChunk(_LENGTH - end, _SNAPSHOT, _LENGTH, count, _SNAPSHOT, 1, 2),
    ]
    steps = [first, (second, [Save(_LENGTH, 0), Save(_LENGTH, count)])]

    def runner(backend: Backend, dtype: torch.dtype) -> Callable[[], Tensor]:
        cache = backend.kv_cache(shape, 2 * count, block_size)
        batches = []
        for chunks, saves in steps:
            rows = torch.cat([inputs[each.start : each.end] for each in chunks]).to(dtype)
            records = array("i", chain(*chunks)), array("i", chain(*saves))
            states = compare.ints(cache.plan_states(*records, len(rows)))
            batch = Batch._make([tables] * len(Batch._fields))._replace(states=states)
            batches.append((cache.recurrence(batch), rows))
        return lambda: torch.cat([run(layer, rows) for run, rows in batches])

    named = "recur", f"{state.num_value_heads} heads of {state.key_size} by {state.value_size}"
    expected = runner(compare.reference, torch.float32)()
    result = compare.close(*named, runner(compare.backend, compare.dtype), expected)
    compare.invariant(*named, result[_SNAPSHOT:_LENGTH], result[_LENGTH:])
