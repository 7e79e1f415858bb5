"""A worker's part in setting speculation up: which drafts it takes, and what its steps cost."""

import structlog

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Assignment, Ready
from octavo_kernels.interface import Backend
from octavo_worker.execution.runner import Runner
from octavo_worker.execution.step_timing import time_steps

log = structlog.get_logger()

_SLOW_DRAFT = 0.5  # of the target's time for a token


def choose_method(assignment: Assignment, backend: Backend) -> str:
    """ngram, draft, or nothing."""
    if assignment.speculation == "auto":
        return "ngram" if backend.is_batch_invariant else ""
    if assignment.speculation == "off":
        return ""
    if not backend.is_batch_invariant:
        log.warning("this back end is not batch-invariant, so drafts may change how sums round")
    return assignment.speculation


def add_timings(ready: Ready, assignment: Assignment, target: Runner, draft: Runner | None) -> None:
    """Times both models' steps, if the depth of drafts is to follow what they cost."""
    if not (ready.speculation and assignment.adapts_depth):
        return
    max_rows = min(ready.max_num_batched_tokens, wire.max_samples(assignment.max_num_seqs))
    for name, runner, spec, timings in (
        ("target", target, assignment.model, ready.step_seconds),
        ("draft", draft, assignment.draft_model, ready.draft_step_seconds),
    ):
        if runner:
            limit = min(max_rows, spec.max_len)
            seconds = time_steps(runner, limit, assignment.block_size, spec.vocab_size)
            timings.update(seconds)
            by_rows = {str(rows): round(1000 * each, 2) for rows, each in seconds.items()}
            log.info("steps timed", model=name, ms_by_rows=by_rows)
    if draft and ready.draft_step_seconds[1] > _SLOW_DRAFT * ready.step_seconds[1]:
        log.warning("the draft model takes over half the served one's time, so it will seldom run")
