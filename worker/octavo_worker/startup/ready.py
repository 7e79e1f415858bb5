"""Writes a worker's Ready: its limits, its fingerprint, and what speculation would cost on it."""

import hashlib
import json
from collections.abc import Sequence
from importlib.metadata import version

import structlog

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Assignment, Ready
from octavo_worker.execution.runner import Runner
from octavo_worker.startup import capacity
from octavo_worker.startup.step_timing import time_steps
from octavo_worker.startup.weights import Weights

log = structlog.get_logger()

_SLOW_DRAFT = 0.5  # of the served model's time for a token


def describe(
    weights: Weights, runners: Sequence[Runner], assignment: Assignment, num_swap_blocks: int
) -> Ready:
    backend, target = weights.backend, runners[0]
    numerics = [
        version("octavo"),
        backend.name,
        backend.numerics,
        target.shard.size,
        assignment.model.quantization,
        assignment.logprobs_mode,
    ]
    identity = json.dumps([weights.digest, assignment.model.config_json, numerics])
    ready = Ready(
        backend=backend.name,
        num_blocks=len(target.cache.blocks),
        num_swap_blocks=num_swap_blocks,
        weights_digest=weights.digest,
        fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:16],
        max_num_batched_tokens=assignment.max_num_batched_tokens,
        max_num_seqs=assignment.max_num_seqs,
        kv_groups=[spec.message() for spec in target.model.shape.kv_groups],
        speculation=capacity.speculation_method(assignment, backend),
        state_blocks=target.cache.state_blocks,
        max_state_lag=state.max_lag if (state := target.model.shape.state) else 0,
    )
    if ready.speculation and not backend.is_batch_invariant:
        log.warning("this back end is not batch-invariant, so drafts may change how sums round")
    if ready.speculation and assignment.adapts_depth:
        _add_timings(ready, assignment, runners)
    return ready


def _add_timings(ready: Ready, assignment: Assignment, runners: Sequence[Runner]) -> None:
    """Times each model's steps. The scheduler chooses the depth of drafts from these times."""
    max_rows = min(ready.max_num_batched_tokens, wire.max_samples(assignment.max_num_seqs))
    reports = [
        ("target", assignment.model, ready.step_seconds),
        ("draft", assignment.draft_model, ready.draft_step_seconds),
    ]
    for runner, (name, spec, timings) in zip(runners, reports, strict=False):
        limit = min(max_rows, spec.max_len)
        seconds = time_steps(runner, limit, assignment.block_size, spec.vocab_size)
        timings.update(seconds)
        by_rows = {str(rows): round(1000 * each, 2) for rows, each in seconds.items()}
        log.info("steps timed", model=name, ms_by_rows=by_rows)
    if len(runners) > 1 and ready.draft_step_seconds[1] > _SLOW_DRAFT * ready.step_seconds[1]:
        log.warning("the draft model takes over half the served one's time, so it will seldom run")
