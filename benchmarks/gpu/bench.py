"""What the GPU benchmarks share: a back end, a clock, the card's ceilings, and the loads."""

import statistics
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import torch

from benchmarks.gpu.random_models import BLOCK_SIZE, LLAMA_8B, QWEN_600M, TOY, Shape
from benchmarks.steps import Steps, joined
from octavo_common.integers import cdiv
from octavo_common.protos.worker_pb2 import Step
from octavo_kernels.triton.backend import TritonBackend

_TIMED_SECONDS = 0.1  # of each run


class Part(NamedTuple):
    """Some equal sequences of a step: their count, their chunks' length, and their context."""

    count: int
    length: int
    context: int


class Load(NamedTuple):
    """One step's shape."""

    name: str
    parts: list[Part]

    @property
    def num_blocks(self) -> int:
        return sum(part.count * cdiv(part.context, BLOCK_SIZE) for part in self.parts)

    def step(self) -> Step:
        steps = []
        first_block = 0
        for part in self.parts:
            own = Steps(part.count, part.context, BLOCK_SIZE, first_block=first_block)
            steps.append(own.chunks(part.count, part.length))
            first_block += own.num_blocks
        return joined(steps)

    def kv_bytes(self, shape: Shape) -> int:
        """What one layer's attention must read, in 16 bits."""
        return 2 * shape.kv_values * sum(part.count * part.context for part in self.parts)

    def attention_flop(self, shape: Shape) -> float:
        """One layer's operations, counting only the keys that each row may see."""
        pairs = sum(count * n * (context - (n - 1) / 2) for count, n, context in self.parts)
        return 4 * pairs * shape.num_attention_heads * shape.head_dim


DECODE = Load("decode, 64 x 1k", [Part(64, 1, 1024)])
ONE_DECODE = Load("decode, 1 x 1k", [Part(1, 1, 1024)])
LONG_DECODE = Load("decode, 1 x 32k", [Part(1, 1, 32768)])
UNEVEN_DECODE = Load("decode, 32k beside 63 x 256", [Part(1, 1, 32768), Part(63, 1, 256)])
DRAFTS = Load("drafts of 4, 16 x 4k", [Part(16, 5, 4096)])
PROMPT = Load("prompt, 8k", [Part(1, 8192, 8192)])
SHORT_PROMPTS = Load("prompts, 4 x 512", [Part(4, 512, 512)])
LATE_CHUNK = Load("the last 512 of 16k", [Part(1, 512, 16384)])
LONG_MIXED = Load("a 32k decode beside a chunk of 16", [Part(1, 1, 32768), Part(1, 16, 16)])
MIXED = Load("63 x 1k beside a chunk of 449", [Part(63, 1, 1024), Part(1, 449, 1024)])


class Bench:
    """A toy has tiny sizes and runs anywhere. It shows only that the benchmarks run."""

    def __init__(self, *, is_toy: bool, deterministic: bool) -> None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
        self.new_backend = partial(TritonBackend, device, dtype, dtype, deterministic=deterministic)
        # Only for kernels with no weights: a back end keeps its weights.
        self.backend = self.new_backend()
        self.like = {"device": device, "dtype": dtype}
        self.is_toy = is_toy
        self.shapes = [TOY] if is_toy else [LLAMA_8B, QWEN_600M]

    def sized(self, load: Load) -> Load:
        if not self.is_toy:
            return load
        parts = [
            Part(min(count, 2), min(n, 12), 12 if n == end else 70) for count, n, end in load.parts
        ]
        return Load(load.name, parts)

    def seconds(self, run: Callable[[], object]) -> float:
        """One call's seconds: the median of three runs of many, after two calls to warm up."""

        def timed(repeats: int) -> float:
            start = time.perf_counter()
            for _ in range(repeats):
                run()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            return (time.perf_counter() - start) / repeats

        if self.is_toy:
            return timed(1)
        timed(1)
        repeats = max(1, round(_TIMED_SECONDS / timed(1)))
        return statistics.median(timed(repeats) for _ in range(3))

    def replayed_seconds(self, run: Callable[[], torch.Tensor]) -> float:
        """As a CUDA graph, so that launching is not timed."""
        return self.seconds(self.backend.capture(run))

    @cached_property
    def bandwidth(self) -> float:
        """The bytes a second that a copy reads and writes."""
        source, target = torch.randn(2, 1 << (10 if self.is_toy else 28), **self.like)
        return 2 * source.nbytes / self.seconds(lambda: target.copy_(source))

    @cached_property
    def flops(self) -> float:
        """The FLOP a second of a large matrix product."""
        side = 32 if self.is_toy else 8192
        square = torch.randn(side, side, **self.like)
        return 2 * side**3 / self.seconds(lambda: square @ square)

    def verdict(self, target: str, figure: str | None, is_met: bool) -> None:
        outcome = "not measured"
        if figure and not self.is_toy:
            outcome = f"{'met' if is_met else 'MISSED'}, {figure}"
        print(f"Target: {target}: {outcome}")
