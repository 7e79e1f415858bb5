"""Sizes a worker's KV cache, its swap space and its limits for a step."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from octavo_common.cache_specs import (
    CacheSpec,
    FullAttention,
    KVLayout,
    SlidingWindow,
    group_layers,
)
from octavo_common.errors import FatalError
from octavo_common.integers import cdiv
from octavo_common.protos.worker_pb2 import Assignment
from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.cache import CacheShape
from octavo_worker.config import WorkerConfig
from octavo_worker.device import resources
from octavo_worker.device.shard import Shard

# Default sizes, as fractions of free host memory. The rest is for activations and other processes.
_CPU_CACHE_FRACTION = 0.5
_SWAP_FRACTION = 0.25
_LARGE_GPU_BYTES = 70 << 30
_USABLE_STATES = 4  # for each sequence: its own, and snapshots
_DRAFT_LAG = 8  # the deepest draft on a recurrent state. Each token adds about 3% to a state
STEP_FIX = "lower --max-num-batched-tokens or --max-num-seqs"


def gpu_bytes(device: torch.device, shard: Shard) -> int:
    """The memory of the ranks' smallest card, so that all choose the same limits. 0 on a CPU."""
    if device.type != "cuda":
        return 0
    return shard.all_reduce_min(torch.cuda.get_device_properties(device).total_memory, device)


def with_defaults(assignment: Assignment, gpu_bytes: int) -> Assignment:
    """Fills in the limits that the assignment leaves to the worker.

    The default budget keeps the device busy. A larger one would only raise the inter-token latency.
    """
    is_large = gpu_bytes >= _LARGE_GPU_BYTES
    filled = Assignment(
        max_num_seqs=1024 if is_large else 256,
        max_num_batched_tokens=8192 if is_large else 2048 if gpu_bytes else 256,
    )
    filled.MergeFrom(assignment)
    return filled


def arranged(
    shape: CacheShape, specs: Sequence[CacheSpec], assignment: Assignment, *, has_drafts: bool
) -> CacheShape:
    """The model's shape, with its layers in KV groups, and room in any state for drafts."""
    if shape.state:
        shape = replace(shape, state=shape.state._replace(max_lag=_DRAFT_LAG if has_drafts else 1))
    full = FullAttention()
    max_len = assignment.model.max_len
    specs = [full if isinstance(s, SlidingWindow) and s.window >= max_len else s for s in specs]
    # A draft model may catch up on any token, and so needs a KV group that keeps all its blocks.
    if assignment.HasField("draft_model") and full not in specs:
        return shape
    sizes = [heads.num_kv_heads * heads.head_size for heads in shape.layers]
    kv_groups, layer_groups = group_layers(specs, sizes)
    return replace(shape, kv_groups=kv_groups, layer_groups=layer_groups)


def speculation_method(assignment: Assignment, backend: Backend) -> str:
    """Returns ngram, draft, or an empty string for none."""
    if assignment.speculation == "auto":
        return "ngram" if backend.is_batch_invariant else ""
    return "" if assignment.speculation == "off" else assignment.speculation


def count_blocks(
    config: WorkerConfig,
    assignment: Assignment,
    device: torch.device,
    layout: KVLayout,
    block_bytes: int,
    profile: Callable[[], tuple[int, int]],
) -> int:
    """Returns the number of KV cache blocks. Raises if they cannot hold one sequence.

    `profile` runs the largest steps, and returns the GPU's free and total bytes at that point.
    """
    num_groups = len(layout.groups)
    block_bytes *= num_groups  # the options, like these messages, count blocks of all the layers
    if config.num_blocks is not None:
        count = config.num_blocks
        fix = "raise --num-blocks"
    elif config.kv_cache_size is not None:
        count = config.kv_cache_size // block_bytes
        fix = "raise --kv-cache-size"
    else:
        if device.type != "cpu":
            free, total = profile()
            budget = free - total * (1 - config.gpu_memory_utilization)
            fix = "raise --gpu-memory-utilization, or lower --max-num-seqs"
        else:
            budget = resources.free_memory() * _CPU_CACHE_FRACTION / config.ranks_on_host
            fix = "free some memory or set --kv-cache-size"
        of_states = cdiv(_USABLE_STATES * layout.state_blocks, num_groups)
        of_tokens = cdiv(assignment.model.max_len, layout.block_size)
        max_usable = assignment.max_num_seqs * (of_tokens + of_states)
        count = max(0, min(int(budget // block_bytes), max_usable))

    needed = max(assignment.required_len, 2)  # at least one prompt token and one output token
    if (held := layout.max_len(count * num_groups)) < needed:
        states = f", of which a recurrent state takes {cdiv(layout.state_blocks, num_groups)}"
        states *= bool(layout.state_blocks)
        raise FatalError(
            f"the KV cache holds {held} tokens ({count} blocks of {block_bytes} "
            f"bytes{states}), and one sequence needs {needed}: {fix}"
            + (", or lower the scheduler's --max-model-len" if assignment.required_len else "")
        )
    return count * num_groups


def count_swap_blocks(
    config: WorkerConfig,
    assignment: Assignment,
    device: torch.device,
    num_groups: int,
    num_blocks: int,
    block_bytes: int,
) -> int:
    """Returns the number of blocks to keep in host memory for swapped-out sequences."""
    if not assignment.swapping:
        return 0
    if config.swap_blocks is not None:
        return config.swap_blocks * num_groups
    budget = resources.free_memory() * _SWAP_FRACTION / config.ranks_on_host
    if device.type == "cuda":  # round down, since torch rounds pinned memory up to a power of two
        budget = 1 << int(budget).bit_length() >> 1
    return min(num_blocks, int(budget // block_bytes))
