"""Decides how much a worker takes on: blocks in its KV cache, and tokens in a step."""

from collections.abc import Callable

import torch

from octavo_common.errors import FatalError
from octavo_common.protos.worker_pb2 import Assignment
from octavo_worker.config import WorkerConfig
from octavo_worker.loading import resources

# The rest is left for activations and for whatever else the host runs.
_SHARE_OF_FREE_HOST_MEMORY = 0.5
_SWAP_SHARE_OF_FREE_HOST_MEMORY = 0.25


def token_budget(assignment: Assignment, device: torch.device) -> int:
    """Enough to keep the device busy; more would only lengthen the pauses in running streams."""
    return assignment.max_num_batched_tokens or (2048 if device.type == "cuda" else 256)


def count_blocks(
    config: WorkerConfig,
    assignment: Assignment,
    device: torch.device,
    block_bytes: int,
    profile: Callable[[], tuple[int, int]],
) -> int:
    """`profile` gives a GPU's free and total bytes, with all but the KV cache in use."""
    block_size = assignment.block_size
    if config.num_blocks is not None:
        count, fix = config.num_blocks, "raise --num-blocks"
    elif config.kv_cache_size is not None:
        count, fix = config.kv_cache_size // block_bytes, "raise --kv-cache-size"
    else:
        if device.type == "cuda":
            free, total = profile()
            budget = free - total * (1 - config.gpu_memory_utilization)
            fix = "raise --gpu-memory-utilization, or lower --max-num-seqs"
        else:
            budget = resources.free_memory() * _SHARE_OF_FREE_HOST_MEMORY / config.ranks_on_host
            fix = "free some memory or set --kv-cache-size"
        most_useful = assignment.max_num_seqs * -(-assignment.model.max_len // block_size)
        count = max(0, min(int(budget // block_bytes), most_useful))

    needed = max(assignment.required_len, 2)  # a prompt token and an answer token
    if count * block_size < needed:
        raise FatalError(
            f"the KV cache holds {count * block_size} tokens ({count} blocks of {block_bytes} "
            f"bytes), and one sequence needs {needed}: {fix}"
            + (", or lower the scheduler's --max-model-len" if assignment.required_len else "")
        )
    return count


def count_swap_blocks(
    config: WorkerConfig,
    assignment: Assignment,
    device: torch.device,
    num_blocks: int,
    block_bytes: int,
) -> int:
    if not assignment.swapping:
        return 0
    if config.swap_blocks is not None:
        return config.swap_blocks
    budget = resources.free_memory() * _SWAP_SHARE_OF_FREE_HOST_MEMORY / config.ranks_on_host
    if device.type == "cuda":  # torch rounds pinned memory up to a power of two
        budget = 1 << int(budget).bit_length() >> 1
    return min(num_blocks, int(budget // block_bytes))
