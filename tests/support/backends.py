"""Each back end that this machine can run, by a short name."""

from array import array

import pytest
import torch

from octavo_kernels import selection
from octavo_worker.device.staging import Staging
from octavo_worker.execution.batching import batch_arrays, batch_of
from octavo_worker.execution.block_tables import BlockTable
from octavo_worker.execution.states import State

if selection.why_missing("cpu"):  # as in the GPU bundle, which selects no test of it
    INSTRUCTION_SETS = ["portable"]
else:
    from octavo_kernels.cpu import _native

    INSTRUCTION_SETS = _native.instruction_sets()  # each has bfloat16 arithmetic, fast or not
CPU = [name for name in INSTRUCTION_SETS if name not in ("amx", "avx512_bf16")]  # for float32
CPU_CACHES = [
    *((name, kv_dtype) for name in CPU for kv_dtype in (torch.float32, torch.float16, torch.int8)),
    *((name, torch.bfloat16) for name in INSTRUCTION_SETS),
]
FAST = [*CPU, "triton"]
ALL = [*FAST, "reference"]
SLOW_TRITON = pytest.param("triton", marks=pytest.mark.slow)  # for a whole model, interpreted
WITH_SLOW_TRITON = [*CPU, "reference", SLOW_TRITON]
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter gets bfloat16 wrong.
TRITON_HALVES = [torch.float16] + [torch.bfloat16] * torch.cuda.is_available()


def options(name):
    """A worker's, for that back end."""
    if name in INSTRUCTION_SETS:
        return {"backend": "cpu", "instruction_set": name}
    return {"backend": name, "device": TRITON_DEVICE if name == "triton" else "cpu"}


def make(name, *, threads=2, kv_dtype=torch.float32, **settings):
    return selection.create(
        options(name)["backend"],
        torch.device(options(name).get("device", "cpu")),
        threads=threads,
        stored_dtype=torch.float32,
        kv_dtype=kv_dtype,
        instruction_set=name if name in INSTRUCTION_SETS else None,
        **settings,
    )


def make_for_cache(name, kv_dtype, threads=2):
    """With the arithmetic that such a cache needs."""
    compute_dtype = torch.bfloat16 if kv_dtype == torch.bfloat16 else torch.float32
    return make(name, threads=threads, kv_dtype=kv_dtype, compute_dtype=compute_dtype)


def activations(backend, x):
    """A copy of `x`, as that back end takes it."""
    return x.to(
        backend.device, torch.float32 if backend.name == "cpu" else backend.dtype, copy=True
    )


def batch(cache, chunks):
    """From (block table, start, end) for each sequence."""
    chunks = [
        (BlockTable(array("i", table), 1, 0, 0, State()), start, end)
        for table, start, end in chunks
    ]
    return batch_of(Staging(cache.blocks.device, 0).upload(batch_arrays(cache, array("i"), chunks)))
