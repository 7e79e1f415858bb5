"""What a step costs the scheduler, and how that grows with the queue and the context."""

import asyncio
import gc
import random
import statistics
import time
from array import array
from collections import deque
from collections.abc import Iterator

from benchmarks import fleet, simulated_workers
from octavo.bench.loads import Load
from octavo_common.protos.worker_pb2 import ToWorker
from octavo_scheduler.block_hashes import extend_hashes
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.main import ALLOCATIONS_BETWEEN_COLLECTIONS
from octavo_scheduler.params import Params, SamplingParams

SEQUENCES = 256
BLOCK_SIZE = 16
# The requests that wait, and the tokens in each prompt.
CASES = {"base": (384, 400), "10 x the queue": (3840, 400), "10 x the context": (384, 4000)}
REPEATS = 5


def core_steps(waiting: int, context: int, turnover: bool, num_teams: int = 1) -> Iterator[float]:
    """The seconds for each full step: to plan it, serialise it, check its result and apply that.

    With `turnover`, answers end after about 400 tokens, and others are admitted in their place.
    """
    core = Scheduler(SEQUENCES + waiting)
    core.add_worker("w", Limits(simulated_workers.NUM_BLOCKS, BLOCK_SIZE, SEQUENCES, 8192))
    rng = random.Random(0)
    for index, job in enumerate(Load([(context, 1)]).jobs(rng, SEQUENCES + waiting)):
        length = rng.randrange(1, 400 if index < SEQUENCES else 800) if turnover else 4000
        params = Params(
            length, sampling=SamplingParams(0.8, seed=index), team=str(index % num_teams)
        )
        hashes = extend_hashes([], array("i", job.prompt), context, BLOCK_SIZE, "")  # a front end's
        core.add(str(index), job.prompt, params, [index], prompt_hashes=hashes)
    gc.collect()
    sent = deque()
    has_filled = False
    while len(core.queue):
        start = time.perf_counter()
        for _, step in core.plan():
            sent.append((step, step.message().SerializeToString()))
        planning = time.perf_counter() - start
        step, data = sent.popleft()
        result = simulated_workers.answer(ToWorker.FromString(data).step)
        start = time.perf_counter()
        assert step.is_answered_by(result, 49152)
        core.apply("w", result)
        core.outputs.take()
        applying = time.perf_counter() - start
        if has_filled := has_filled or len(step.samples) > 0.98 * SEQUENCES:
            yield planning + applying


def core_step_seconds(turnover: bool) -> list[float]:
    """Each case's mean. They take turns of a few steps, so that drift affects them all alike."""
    cases = [core_steps(*case, turnover) for case in CASES.values()]
    turns = [[sum(next(steps) for _ in range(10)) / 10 for steps in cases] for _ in range(20)]
    return [statistics.mean(each) for each in zip(*turns, strict=True)]


def process_step_seconds(waiting: int, context: int) -> float:
    """All the CPU time of a real scheduler process for each step, under streaming calls."""
    with simulated_workers.fleet(1, 0.01, max_queue=8192) as server:
        row = asyncio.run(fleet.drive(server, SEQUENCES + waiting, 6, context))
    return SEQUENCES / row["tokens_per_scheduler_cpu_second"]


def report(title: str, runs: list[list[float]]) -> None:
    print(title)
    for index, name in enumerate(CASES):
        seconds = statistics.median(run[index] for run in runs)
        ratio = statistics.median(run[index] / run[0] for run in runs)
        print(f"  {name}: {seconds * 1e3:.2f} ms, {ratio:.2f} x", flush=True)


def main() -> None:
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)  # as in the scheduler's process
    for turnover in (False, True):
        runs = [core_step_seconds(turnover) for _ in range(REPEATS)]
        report(f"{SEQUENCES} sequences in the core, {'with' if turnover else 'no'} turnover", runs)
    runs = [[process_step_seconds(*case) for case in CASES.values()] for _ in range(REPEATS)]
    report(f"{SEQUENCES} sequences in the whole process, with turnover", runs)


if __name__ == "__main__":
    main()
