"""Each back end that this machine can run, by a short name."""

import numpy as np
import torch

from octavo_kernels import selection
from octavo_kernels.cpu import _native
from octavo_worker.batching import make_batch

CPU = _native.instruction_sets()
FAST = [*CPU, "triton"]
ALL = [*FAST, "reference"]


def make(name, *, threads=2, kv_dtype=torch.float32):
    kind = "cpu" if name in CPU else name
    return selection.create(
        kind,
        selection.default_device(kind) if kind == "triton" else torch.device("cpu"),
        threads=threads,
        stored_dtype=torch.float32,
        kv_dtype=kv_dtype,
        instruction_set=name if name in CPU else None,
    )


def batch(backend, block_size, chunks):
    """From (block table, start, end) for each sequence."""
    tables = [block for table, _, end in chunks for block in table[: -(-end // block_size)]]
    lengths = [end - start for _, start, end in chunks], [end for _, _, end in chunks], tables
    return make_batch(*(np.array(each, np.int32) for each in lengths), block_size, backend.device)
