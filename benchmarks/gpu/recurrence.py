"""The gated delta rule beside its floor, which is to read and write each state once."""

from dataclasses import replace

import torch

from benchmarks.gpu import bench as loads
from benchmarks.gpu.bench import Bench, Load
from benchmarks.gpu.random_models import BLOCK_SIZE
from benchmarks.steps import random_delta_layer, staged_batch, with_states
from octavo_kernels.interface.cache import CacheShape, Heads
from octavo_kernels.interface.recurrence import StateShape

LOADS = [loads.ONE_DECODE, loads.DECODE, loads.DRAFTS, loads.MIXED, loads.SHORT_PROMPTS]
LOADS += [loads.PROMPT]
# Four layers run in turn, so that a large batch's states are not found in the L2 cache.
QWEN_9B = CacheShape((Heads(16, 4, 256),) * 8, state=StateShape(4, 16, 32, 128, 128, 4))
_TOY = CacheShape((Heads(2, 1, 16),), state=StateShape(1, 1, 1, 8, 8, 4))


def our_recurrence(bench: Bench, shape: CacheShape, load: Load) -> float:
    """The seconds of one layer."""
    size = bench.backend.block_layout(shape, BLOCK_SIZE).state_blocks
    cache = bench.backend.kv_cache(shape, size * sum(p.count for p in load.parts), BLOCK_SIZE)
    cache.blocks.zero_()
    batch = staged_batch(cache, with_states(load.step(), size, 0))
    recur = cache.recurrence(batch)
    first, width = random_delta_layer(shape.state, bench.backend.device)
    layers = [replace(first, index=index) for index in range(shape.state.num_layers)]
    inputs = torch.randn(len(batch.positions), width, **bench.like)
    return bench.replayed_seconds(lambda: [recur(each, inputs) for each in layers][-1]) / len(
        layers
    )


def report(bench: Bench) -> None:
    shape = _TOY if bench.is_toy else QWEN_9B
    state_bytes = 4 * shape.state.num_value_heads * shape.state.matrix_floats
    print(f"{'One recurrent layer of Qwen3.5-9B, µs':40}{'ours':>10}{'floor':>10}")
    for load in map(bench.sized, LOADS):
        floor = 2 * state_bytes * sum(part.count for part in load.parts) / bench.bandwidth
        print(f"{load.name:40}{1e6 * our_recurrence(bench, shape, load):10.1f}{1e6 * floor:10.1f}")
