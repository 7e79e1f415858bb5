"""What a scheduler costs: for one step in the core, and for each token in a real process."""

import random
import statistics
import time
from collections import deque
from typing import NamedTuple

import psutil

from benchmarks import engines, simulated_workers
from octavo import launcher
from octavo.bench import servers
from octavo.bench.loads import Load
from octavo_common.protos.worker_pb2 import ToWorker
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.params import Params, SamplingParams
from octavo_scheduler.core.scheduler import Scheduler

SEQUENCES = 256
# The requests that wait, and the tokens in each prompt.
CASES = {"base": (256, 400), "10 x the queue": (2560, 400), "10 x the context": (256, 4000)}


class Throughput(NamedTuple):
    tokens_a_second: float
    busy: float  # the share of a core that the scheduler's process took


def step_seconds(waiting: int, context: int) -> float:
    """To plan a step, serialise it, check its result and apply that, with sampling on."""
    core, rng, sent = Scheduler(), random.Random(0), deque()
    core.add_worker("w", Limits(simulated_workers.NUM_BLOCKS, 16, SEQUENCES, 8192))
    for index, job in enumerate(Load([(context, 1)]).jobs(rng, SEQUENCES + waiting)):
        core.add(str(index), job.prompt, Params(4000, sampling=SamplingParams(0.8, seed=index)))
    times: list[float] = []
    while len(times) < 320:
        start = time.perf_counter()
        for _, step in core.plan():
            sent.append((step, ToWorker(step=step.message()).SerializeToString()))
        planning = time.perf_counter() - start
        step, data = sent.popleft()
        result = simulated_workers.answer(ToWorker.FromString(data).step)
        start = time.perf_counter()
        assert step.is_answered_by(result, 49152)
        core.apply("w", result)
        if step.num_tokens == len(step.samples) == SEQUENCES:
            times.append(planning + time.perf_counter() - start)
    return statistics.mean(times)


def throughput(server: launcher.LocalServer, load: Load, stream: bool) -> Throughput:
    (process,) = [each for each in psutil.Process().children() if "scheduler" in each.cmdline()]
    jobs, before = load.jobs(random.Random()), sum(process.cpu_times()[:2])
    traces = engines.run(servers.octavo(server.address), jobs, stream=stream, temperature=0.8)
    seconds, used = engines.seconds_of(traces), sum(process.cpu_times()[:2]) - before
    return Throughput(sum(job.max_tokens for job in jobs) / seconds, used / seconds)


def main() -> None:
    times: dict[str, list[float]] = {name: [] for name in CASES}
    for _ in range(3):
        for name, case in CASES.items():
            times[name].append(step_seconds(*case))
    for name, each in times.items():
        median = statistics.median(each)
        ratio = median / statistics.median(times["base"])
        print(f"a step of {SEQUENCES} sequences, {name}: {median * 1e3:.2f} ms, {ratio:.2f} x")

    with simulated_workers.fleet(1, step_seconds=0.003) as server:
        for name, stream, load in (
            ("whole answers", False, Load([(400, 400)] * 1024)),
            ("streams", True, Load([(400, 400)] * 1024)),
            ("streams, 10 x the queue", True, Load([(400, 400)] * 2816)),
            ("streams, 10 x the context", True, Load([(4000, 4000)] * 512)),
        ):
            runs = [throughput(server, load, stream) for _ in range(3)]
            rate, busy = sorted(runs)[1]
            print(
                f"{name}: {rate:,.0f} tokens/s on {busy:.0%} of a core, "
                f"{busy / rate * 1e6:.1f} us for each token",
                flush=True,
            )


if __name__ == "__main__":
    main()
