"""What a scheduler costs: for one step in the core, and for each token in a real process."""

import random
import statistics
import time
from collections import deque
from typing import NamedTuple

import psutil

from benchmarks import engines, simulated_workers
from octavo import launcher
from octavo.bench import report, servers
from octavo.bench.loads import Load
from octavo_common.protos.worker_pb2 import ToWorker
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.params import Params, SamplingParams

SEQUENCES = 256
# The requests that wait, and the tokens in each prompt.
CASES = {"base": (384, 400), "10 x the queue": (3840, 400), "10 x the context": (384, 4000)}


class Throughput(NamedTuple):
    tokens_a_second: float
    busy: float  # the share of a core that the scheduler's process took
    tokens_in_message: float | None
    p99_gap: float | None  # seconds between two messages of a stream


def step_seconds(waiting: int, context: int, turnover: bool) -> float:
    """To plan a step, serialise it, check its result and apply that, with sampling on.

    With `turnover`, answers end after about 400 tokens, and others are admitted in their place.
    """
    core, rng, sent = Scheduler(SEQUENCES + waiting), random.Random(0), deque()
    core.add_worker("w", Limits(simulated_workers.NUM_BLOCKS, 16, SEQUENCES, 8192))
    for index, job in enumerate(Load([(context, 1)]).jobs(rng, SEQUENCES + waiting)):
        length = rng.randrange(1, 400 if index < SEQUENCES else 800) if turnover else 4000
        core.add(str(index), job.prompt, Params(length, sampling=SamplingParams(0.8, seed=index)))
    times: list[float] = []
    while len(times) < 200:
        start = time.perf_counter()
        for _, step in core.plan():
            sent.append((step, ToWorker(step=step.message()).SerializeToString()))
        planning = time.perf_counter() - start
        step, data = sent.popleft()
        result = simulated_workers.answer(ToWorker.FromString(data).step)
        start = time.perf_counter()
        assert step.is_answered_by(result, 49152)
        core.apply("w", result)
        if times or len(step.samples) > 0.98 * SEQUENCES:
            times.append(planning + time.perf_counter() - start)
    assert len(core.queue), "the queue ran dry"
    return statistics.mean(times)


def throughput(server: launcher.LocalServer, load: Load, stream: bool) -> Throughput:
    (process,) = [each for each in psutil.Process().children() if "scheduler" in each.cmdline()]
    jobs, before = load.jobs(random.Random()), sum(process.cpu_times()[:2])
    traces = engines.run(servers.octavo(server.address), jobs, stream=stream, temperature=0.8)
    used, summary = sum(process.cpu_times()[:2]) - before, report.summarise(traces)
    gaps = summary["latency_seconds"].get("inter_token_latency", {})
    rate, merged = summary["output_tokens_per_second"], summary["tokens_per_message"]
    return Throughput(rate, used / summary["seconds"], merged, gaps.get("p99"))


def main() -> None:
    for turnover in (False, True):
        print(f"a step of {SEQUENCES} sequences, {'with' if turnover else 'without'} turnover")
        runs = [[step_seconds(*case, turnover) for case in CASES.values()] for _ in range(3)]
        medians = [statistics.median(each) for each in zip(*runs, strict=True)]
        for name, seconds in zip(CASES, medians, strict=True):
            print(f"  {name}: {seconds * 1e3:.2f} ms, {seconds / medians[0]:.2f} x", flush=True)

    with simulated_workers.fleet(1, step_seconds=0.003, max_queue=8192) as server:
        for stream, name in [(False, "base"), *((True, name) for name in CASES)]:
            waiting, context = CASES[name]
            load = Load([(context, 400)] * (SEQUENCES + waiting))
            rate, busy, merged, gap = sorted(throughput(server, load, stream) for _ in range(3))[1]
            print(
                f"{'streams' if stream else 'whole answers'}, {name}: {rate:,.0f} tokens/s on "
                f"{busy:.0%} of a core, {busy / rate * 1e6:.1f} us for each token"
                + (f", {merged:.1f} in a message, p99 gap {gap:.2f} s" if stream else ""),
                flush=True,
            )


if __name__ == "__main__":
    main()
