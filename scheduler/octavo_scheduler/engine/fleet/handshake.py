"""Translates between the scheduler's options and a worker's Assignment and Ready messages."""

import uuid

from octavo_common import cache_specs
from octavo_common.protos.worker_pb2 import Assignment, CacheSpec, Model, Ready
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.core.limits import Limits, Speculation


def assignment(config: SchedulerConfig, model: Model, draft_model: Model | None) -> Assignment:
    """What every worker is asked to load."""
    return Assignment(
        model=model,
        block_size=config.block_size,
        required_len=config.max_model_len or 0,
        max_num_seqs=config.max_num_seqs or 0,
        max_num_batched_tokens=config.max_num_batched_tokens or 0,
        swapping=config.preemption_mode == "swap",
        step_timeout=config.step_timeout,
        scheduler_id=uuid.uuid4().hex,
        speculation="draft" if draft_model else config.speculation,
        draft_model=draft_model,
        max_loras=config.max_loras,
        logprobs_mode=config.logprobs_mode,
        adapts_depth=not config.num_speculative_tokens,
    )


def limits(config: SchedulerConfig, assigned: Assignment, ready: Ready) -> Limits:
    """What the core may ask of a worker that has loaded."""
    return Limits(
        num_blocks=ready.num_blocks,
        block_size=config.block_size,
        max_num_seqs=config.max_num_seqs or ready.max_num_seqs,
        max_num_batched_tokens=ready.max_num_batched_tokens,
        steps_in_flight=config.steps_in_flight,
        num_swap_blocks=ready.num_swap_blocks,
        prefix_caching=config.enable_prefix_caching,
        waiting_served_ratio=config.waiting_served_ratio,
        max_waiting_steps=config.max_waiting_steps,
        fingerprint=ready.fingerprint,
        kv_groups=tuple(map(cache_specs.from_message, ready.kv_groups or [CacheSpec()])),
        state_blocks=ready.state_blocks,
        max_state_lag=ready.max_state_lag,
        max_loras=config.max_loras,
        speculation=Speculation(
            method=ready.speculation,
            fixed_depth=config.num_speculative_tokens or 0,
            step_seconds=tuple(sorted(ready.step_seconds.items())),
            draft_step_seconds=tuple(sorted(ready.draft_step_seconds.items())),
            draft_max_len=assigned.draft_model.max_len,
        ),
    )
