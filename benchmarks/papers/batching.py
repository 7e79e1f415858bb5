"""Compares static and continuous batching as output lengths vary, after Anyscale's study."""

import argparse
import asyncio
import random
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from benchmarks import engines
from benchmarks.papers import figures, lengths
from benchmarks.papers.policies import MAX_LEN, Reservation, StaticBatches
from benchmarks.papers.simulation import KV_SLOTS, simulate
from octavo.bench import servers
from octavo.bench.driver import drive, poisson_arrivals
from octavo.bench.loads import LOADS, Job
from octavo_scheduler.config import DEFAULT_MODEL

STUDY_CAPS = (32, 128, 512, 1536)  # the study's limits on output length
CAPS = [cap // 4 for cap in STUDY_CAPS]  # measured runs use a quarter of its limits and its mean


async def static_latencies(
    address: str, jobs: Sequence[Job], arrivals: Sequence[float]
) -> list[float]:
    """Runs the jobs on Octavo in static batches, and returns each job's latency.

    Prompts are not padded, which favours static batching.
    """
    policy = StaticBatches(engines.STATIC_BATCH)
    upcoming = deque(enumerate(jobs))
    waiting = deque()
    latencies = []
    async with servers.octavo(address) as server:
        start = time.perf_counter()
        while upcoming or waiting:
            if not waiting:
                await asyncio.sleep(start + arrivals[upcoming[0][0]] - time.perf_counter())
            while upcoming and start + arrivals[upcoming[0][0]] <= time.perf_counter():
                waiting.append(upcoming.popleft())
            batch = dict(policy.admit(waiting, 0))
            traces = await drive(server, list(batch.values()), stream=False)
            assert not any(trace.error for trace in traces)
            latencies += [time.perf_counter() - start - arrivals[index] for index in batch]
    return latencies


def throughput(axes: Axes, timed: dict[str, engines.Engine]) -> None:
    """Plots each engine's measured throughput against the limit on output length."""
    rates: dict[str, list[float]] = {name: [] for name in timed}
    for cap in CAPS:
        for name, engine in timed.items():
            jobs = lengths.exponential(16, 32, cap, 32)
            rates[name].append(sum(job.max_tokens for job in jobs) / engine(jobs))
    figures.lines(
        axes, "Measured: 32 requests at once", ("cap on an answer", CAPS), "tokens/s", rates
    )


def simulated_speedup(axes: Axes) -> None:
    """Plots the speedup over static batching, simulated at the study's own scale."""
    speedups: dict[str, list[float]] = {
        "continuous, reserving the maximum": [],
        "continuous, paged": [],
    }
    for cap in STUDY_CAPS:
        jobs = lengths.exponential(512, 128, cap, 1000)
        static = simulate(jobs, policy=StaticBatches(KV_SLOTS // min(MAX_LEN, 512 + cap))).seconds
        policies = (Reservation("maximum", KV_SLOTS), None)
        for each, policy in zip(speedups.values(), policies, strict=True):
            each.append(static / simulate(jobs, policy=policy).seconds)
    speedups["published: continuous"] = [np.nan] * 3 + [8]
    speedups["published: paged"] = [np.nan] * 3 + [23]
    title = "Simulated: 1,000 prompts of 512 tokens"
    figures.lines(axes, title, ("cap on an answer", STUDY_CAPS), "times static batching", speedups)


def latency(axes: Axes, address: str, limited_address: str, rate: float) -> None:
    """Plots the CDF of request latency under Poisson arrivals.

    The server at `limited_address` runs no more sequences at once than a static batch holds.
    """
    arrivals = poisson_arrivals(40, rate, random.Random(0))
    jobs = partial(lengths.exponential, 16, 32, CAPS[-1], 40)
    latencies = {"static": asyncio.run(static_latencies(address, jobs(), arrivals))}
    for name, each in ("continuous, 8 at a time", limited_address), ("continuous", address):
        latencies[name] = [
            t.ended - t.sent for t in engines.run(servers.octavo(each), jobs(), arrivals)
        ]
    title = f"Measured: {rate:g} requests a second"
    for name, seconds in latencies.items():
        axes.ecdf(seconds, label=name)
        print(f"{title}, {name}: p50, p90 = {np.percentile(seconds, [50, 90]).round(2)} s")
    figures.finish(axes, title, "a request's latency, s", "share at or below")


def chat(timed: dict[str, engines.Engine]) -> None:
    """Prints each engine's throughput on the chat load. Octavo runs again before each baseline."""
    ours, *baselines = timed
    tokens = sum(output for _, output in LOADS["chat"].lengths)
    rng = random.Random()
    rates = defaultdict(list)
    for name in (each for baseline in baselines for each in (ours, baseline)):
        rates[name].append(tokens / timed[name](LOADS["chat"].jobs(rng)))
    for name, each in rates.items():
        rate = statistics.median(each)
        print(f"chat, {name}: {rate:.1f} tokens/s, {statistics.median(rates[ours]) / rate:.1f} x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-chat", action="store_true", help="skip the 15-minute chat load")
    options = parser.parse_args()
    with (
        engines.serving(DEFAULT_MODEL) as address,
        engines.serving(DEFAULT_MODEL, max_num_seqs=engines.STATIC_BATCH) as limited_address,
    ):
        timed = {
            "continuous": engines.octavo(address),
            "continuous, 8 at a time": engines.octavo(limited_address),
            "our kernels, static": lambda jobs: max(
                asyncio.run(static_latencies(address, jobs, [0] * len(jobs)))
            ),
            "transformers, static": engines.transformers(DEFAULT_MODEL),
        }
        with figures.panels("batching", 2, 2) as axes:
            throughput(next(axes), timed)
            simulated_speedup(next(axes))
            for rate in (2, 6):
                latency(next(axes), address, limited_address, rate)
        if not options.skip_chat:
            chat(timed)


if __name__ == "__main__":
    main()
