"""Each back end that this machine can run, by a short name."""

import numpy as np
import torch

from octavo_common.protos.worker_pb2 import Step
from octavo_kernels import selection
from octavo_kernels.cpu import _native
from octavo_worker.execution.batching import batch_arrays, batch_of
from octavo_worker.execution.staging import Staging

CPU = _native.instruction_sets()
FAST = [*CPU, "triton"]
ALL = [*FAST, "reference"]
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter gets bfloat16 wrong.
TRITON_HALVES = [torch.float16] + [torch.bfloat16] * torch.cuda.is_available()


def options(name):
    """A worker's, for that back end."""
    if name in CPU:
        return {"backend": "cpu", "instruction_set": name}
    return {"backend": name, "device": TRITON_DEVICE if name == "triton" else "cpu"}


def make(name, *, threads=2, kv_dtype=torch.float32, **settings):
    return selection.create(
        options(name)["backend"],
        torch.device(options(name).get("device", "cpu")),
        threads=threads,
        stored_dtype=torch.float32,
        kv_dtype=kv_dtype,
        instruction_set=name if name in CPU else None,
        **settings,
    )


def batch(backend, block_size, chunks):
    """From (block table, start, end) for each sequence."""
    query_lens = [end - start for _, start, end in chunks]
    tables = [block for table, _, end in chunks for block in table[: -(-end // block_size)]]
    step = Step(
        query_lens=np.int32(query_lens).tobytes(),
        context_lens=np.int32([end for _, _, end in chunks]).tobytes(),
    )
    arrays = batch_arrays(step, np.int32(tables), block_size)
    return batch_of(Staging(backend.device, 0).upload(arrays._asdict()), max(query_lens))
