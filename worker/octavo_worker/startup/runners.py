"""Sizes the KV cache, and makes a warm runner for each loaded model."""

import structlog
import torch

from octavo_common.cache_specs import KVLayout
from octavo_common.protos.worker_pb2 import Assignment
from octavo_worker.config import WorkerConfig
from octavo_worker.device import resources
from octavo_worker.device.shard import Shard
from octavo_worker.execution.runner import Runner
from octavo_worker.startup import capacity, self_check
from octavo_worker.startup.warm_up import warm_up_steps
from octavo_worker.startup.weights import Weights

log = structlog.get_logger()


def make(
    weights: Weights, assignment: Assignment, config: WorkerConfig, shard: Shard
) -> tuple[list[Runner], int]:
    """Returns a runner for each of `weights.models`, and the number of swap blocks.

    A GPU's cache gets the memory that the graphs and a full step leave free. So its runners are
    made and measured with one block, and then resized.
    """
    backend, models = weights.backend, weights.models
    device = backend.device
    blocks = [backend.block_layout(model.shape, assignment.block_size) for model in models]
    sizes = assignment.block_size, assignment.max_num_batched_tokens, blocks[0].state_blocks
    layout = KVLayout(models[0].shape.kv_groups, *sizes)
    num_groups = len(layout.groups)
    block_bytes = sum(each.block_bytes for each in blocks)
    runners: list[Runner] = []

    def add_runners(num_blocks: int, num_swap_blocks: int, most_blocks: int) -> None:
        """The RoPE tables cover the longest sequence that `most_blocks` could hold."""
        longest = max(layout.max_len(most_blocks), layout.token_budget)  # warm-up needs no cache
        max_lens = assignment.model.max_len, assignment.draft_model.max_len
        for model, max_len in zip(models, max_lens, strict=False):
            model.rotary.fill(min(max_len, longest))
            runner = Runner(
                backend,
                model,
                shard,
                assignment,
                num_blocks=num_blocks,
                num_swap_blocks=num_swap_blocks,
                use_graphs=not config.enforce_eager,
                logit_editor=runners[0].logit_editor.for_drafts() if runners else None,
            )
            runners.append(runner)
        for runner in runners:
            self_check.check_graphs(runner, backend, assignment)
        # Warm-up comes after every capture, since a capture empties torch's cache of step memory.
        for runner, max_len in zip(runners, max_lens, strict=False) if device.type != "cpu" else ():
            for step in warm_up_steps(assignment, max_len, runner.num_groups):
                runner.start(step).result()

    def profile() -> tuple[int, int]:
        with resources.out_of_memory("a full step", f"{capacity.STEP_FIX}, or set --enforce-eager"):
            add_runners(1, 0, capacity.gpu_bytes(device, shard) // block_bytes)
        return torch.cuda.mem_get_info(device)

    # One block table serves all ranks, so they take the smallest counts.
    num_blocks = capacity.count_blocks(config, assignment, device, layout, block_bytes, profile)
    num_blocks = shard.all_reduce_min(num_blocks, device)
    num_swap_blocks = capacity.count_swap_blocks(
        config, assignment, device, num_groups, num_blocks, block_bytes
    )
    num_swap_blocks = shard.all_reduce_min(num_swap_blocks, device)
    cache_mib = num_blocks * block_bytes >> 20
    with resources.out_of_memory(
        f"a KV cache of {cache_mib} MiB and {num_swap_blocks // num_groups} swap blocks",
        "set a smaller --kv-cache-size, --gpu-memory-utilization or --swap-blocks",
    ):
        for runner in runners:
            runner.resize(num_blocks, num_swap_blocks)
        if not runners:
            add_runners(num_blocks, num_swap_blocks, num_blocks)
    log.info("KV cache made", num_blocks=num_blocks // num_groups, kv_cache_mib=cache_mib)
    return runners, num_swap_blocks
