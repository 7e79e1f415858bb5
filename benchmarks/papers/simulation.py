"""Drives the real scheduling core on a clock of its own, for runs too long for a CPU."""

import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from benchmarks import simulated_workers
from benchmarks.papers.policies import AdmissionPolicy, Reservation
from octavo.bench.loads import Job
from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step, StepResult
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.outputs import Finished
from octavo_scheduler.params import Params, SamplingParams

# The papers' setting: OPT-13B in 16 bits, and an A100 at the rates on its data sheet.
KV_SLOTS = 15_700
_WEIGHTS = 13e9
_KV_BYTES = 2 * 2 * 5120 * 40
_ATTENTION_FLOPS = 4 * 5120 * 40
_FLOPS = 312e12
_BANDWIDTH = 1555e9


def step_seconds(step: Step) -> float:
    queries = wire.ints(step.query_lens)
    contexts = wire.ints(step.context_lens)
    products = 2 * _WEIGHTS * max(queries.sum() / _FLOPS, 1 / _BANDWIDTH)
    arithmetic = _ATTENTION_FLOPS * (queries @ (contexts - queries / 2)) / _FLOPS
    return float(products + max(arithmetic, int(contexts.sum()) * _KV_BYTES / _BANDWIDTH))


@dataclass
class Outcome:
    """What one simulated run measured."""

    seconds: float = 0.0
    normalized_latencies: list[float] = field(default_factory=list)
    # For each step at which requests were waiting: its sequences, and the tokens that they held.
    full_steps: list[tuple[int, int]] = field(default_factory=list)
    blocks_used: int = 0  # this and the next are summed over the steps
    blocks_unshared: int = 0

    @property
    def batch_size(self) -> float:
        return statistics.mean(sequences for sequences, _ in self.full_steps)

    @property
    def percent_holding_tokens(self) -> float:
        return 100 * statistics.mean(tokens for _, tokens in self.full_steps) / KV_SLOTS


def simulate(
    jobs: Sequence[Job],
    arrivals: Sequence[float] | None = None,
    policy: AdmissionPolicy | None = None,
    *,
    block_size: int = 16,
    slots: int = KV_SLOTS,
    execute: Callable[[Step], StepResult] = simulated_workers.answer,
    **params: object,
) -> Outcome:
    policy = policy or AdmissionPolicy()
    arrivals = arrivals or [0.0] * len(jobs)
    if isinstance(policy, Reservation):  # which keeps the budget itself
        slots *= 2
    core = Scheduler(max_queue=len(jobs))
    outcome = Outcome()
    core.add_worker(
        "w", Limits(slots // block_size, block_size, 256, 2048, 1, prefix_caching=False)
    )
    state = core.workers["w"]
    coming = deque(enumerate(jobs))
    waiting = deque()
    while coming or waiting or core.requests:
        if not waiting and not core.requests:
            outcome.seconds = max(outcome.seconds, arrivals[coming[0][0]])
        while coming and arrivals[coming[0][0]] <= outcome.seconds:
            waiting.append(coming.popleft())
        for index, job in policy.admit(waiting, len(core.requests)):
            settings = Params(job.max_tokens, sampling=SamplingParams(0), **params)
            core.add(str(index), job.prompt, settings, range(settings.n), arrivals[index])

        ((_, step),) = core.plan()
        sequences = [sequence for each in state.running for sequence in each.sequences]
        if waiting or len(core.queue):
            tokens = sum(sequence.num_computed for sequence in sequences)
            outcome.full_steps.append((len(sequences), tokens))
        outcome.blocks_used += state.batch.blocks.pool.num_used
        outcome.blocks_unshared += sum(len(sequence.block_table) for sequence in sequences)

        message = step.message().step
        outcome.seconds += step_seconds(message)
        core.apply("w", execute(message))
        events = core.outputs.take().events
        for index in [int(each.request_id) for each in events if isinstance(each, Finished)]:
            policy.leave(index)
            latency = outcome.seconds - arrivals[index]
            outcome.normalized_latencies.append(latency / jobs[index].max_tokens)
    return outcome
