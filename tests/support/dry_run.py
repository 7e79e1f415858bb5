"""A worker for an H100 whose tensors have no data and whose kernels never run, at any size."""

from functools import cache

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import interpreter, jit

from octavo_kernels.triton import quantized_linear
from octavo_kernels.triton.backend import TritonBackend
from octavo_kernels.triton.tiles import Card
from octavo_worker.config import WorkerConfig
from octavo_worker.execution import staging
from octavo_worker.execution.rank import Rank
from octavo_worker.execution.rank_group import RankGroup
from octavo_worker.execution.shard import Shard
from tests.support import in_process

H100 = Card("H100", 132, 227 << 10)
DEVICE = torch.device("meta")


class DryRun:
    """Lists the launches that the host makes, and the variants that Triton would have compiled."""

    def __init__(self, monkeypatch):
        self.launches = []  # (kernel's name, grid)
        self.variants = set()

        def launch(kernel, *arguments, grid, warmup, **settings):
            _, specialization, options = _binder(kernel)(*arguments, **settings)
            self.launches.append((kernel.fn.__name__, grid))
            self.variants.add((kernel.fn.__name__, repr(specialization), repr(options)))

        def capture(_backend, run):
            result = run()
            return lambda: result

        for kind in (triton.JITFunction, interpreter.InterpretedFunction):
            monkeypatch.setattr(kind, "run", launch)
        monkeypatch.setattr(TritonBackend, "_open_device", lambda _: H100)
        monkeypatch.setattr(TritonBackend, "capture", capture)
        monkeypatch.setattr(quantized_linear, "_has_float8", lambda: True)
        monkeypatch.setattr(staging, "Download", _Fives)

    def worker(self, folder, scheduler=None, quantization=None, **options):
        options = {"backend": "triton", "dtype": "bfloat16", "num_blocks": 64} | options
        ranks = RankGroup(Rank(WorkerConfig(**options), DEVICE, Shard()), [])
        return in_process.Worker(
            folder, scheduler=scheduler, quantization=quantization, ranks=ranks
        )


class _Fives:
    """A step's results, in which every token is 5."""

    def __init__(self, tensors, _device):
        self.is_done = lambda: True
        self.arrays = lambda: {n: np.full(t.shape, 5, np.int32) for n, t in tensors.items()}


@cache
def _binder(kernel):
    """Triton's own function from a launch's arguments to what its variant depends on."""
    if isinstance(kernel, interpreter.InterpretedFunction):
        kernel = triton.JITFunction(kernel.fn, **kernel.kwargs)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return jit.create_function_from_signature(kernel.signature, kernel.params, backend)
