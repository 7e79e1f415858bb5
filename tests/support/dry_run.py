"""A worker for an H100 whose tensors have no data and whose kernels never run, at any size."""

import tempfile
import zlib
from functools import cache

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import interpreter, jit

from octavo_kernels.triton import backend, card, tuning
from octavo_kernels.triton.backend import TritonBackend
from octavo_kernels.triton.card import Card
from octavo_kernels.triton.checks.attention import AttentionCheck
from octavo_kernels.triton.checks.suite import CheckSuite
from octavo_worker.config import WorkerConfig
from octavo_worker.device import staging
from octavo_worker.device.shard import Shard
from octavo_worker.rank import Rank
from octavo_worker.rank_group import RankGroup
from octavo_worker.startup import self_check
from tests.support import in_process

H100 = Card("H100", 90, 132, 227 << 10)
DEVICE = torch.device("meta")


class DryRun:
    """Lists the launches that the host makes, and the variants that Triton would have compiled."""

    def __init__(self, monkeypatch):
        self.launches = []  # (kernel's name, grid)
        self.variants = set()
        self.captures = 0

        def launch(kernel, *arguments, grid, warmup, **settings):
            _, specialization, options = _binder(kernel)(*arguments, **settings)
            self.launches += [(kernel.fn.__name__, grid)] * (not warmup)
            self.variants.add((kernel.fn.__name__, repr(specialization), repr(options)))

        def capture(_backend, run):
            self.captures += 1
            result = run()
            return lambda: result

        for kind in (triton.JITFunction, interpreter.InterpretedFunction):
            monkeypatch.setattr(kind, "run", launch)
        monkeypatch.setattr(card, "open_card", lambda _: H100)
        monkeypatch.setattr(TritonBackend, "capture", capture)
        # No result can be read, so all count as right. The made-up clock chooses at random.
        monkeypatch.setattr(
            backend,
            "stopwatch",
            lambda *trial: 1 + zlib.crc32(f"{len(trial[2].x)} {trial[3]}".encode()) % 7,
        )
        monkeypatch.setattr(tuning, "has_same_bits", lambda *_: True)
        monkeypatch.setattr(AttentionCheck, "tiles_agree", lambda _: True)
        for name in ("add_linear", "add_experts", "run"):
            monkeypatch.setattr(CheckSuite, name, lambda *_: None)
        monkeypatch.setattr(self_check, "check_graphs", lambda *_: None)
        self._cache = tempfile.TemporaryDirectory()
        monkeypatch.setenv("TRITON_CACHE_DIR", self._cache.name)
        monkeypatch.setattr(staging, "Download", _Fives)

    def worker(self, folder, scheduler=None, quantization=None, **options):
        options = {"backend": "triton", "dtype": "bfloat16", "num_blocks": 64} | options
        ranks = RankGroup(Rank(WorkerConfig(**options), DEVICE, Shard()))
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
