"""Sends a workload to a server, and records when each streamed chunk arrives."""

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from tqdm import tqdm

from octavo.bench.loads import Job
from octavo.bench.servers import Server, Settings
from octavo.errors import Error


@dataclass
class Trace:
    """The measurements of one request. Times are in seconds from the start of the run."""

    prompt_tokens: int
    max_tokens: int
    sent: float  # the scheduled arrival time
    message_times: list[float] = field(default_factory=list)  # when each streamed chunk arrived
    ended: float = 0.0
    output_tokens: int = 0
    error: str = ""


def poisson_arrivals(count: int, rate: float, rng: random.Random) -> list[float]:
    """Returns `count` arrival times from 0, at a mean of `rate` requests per second."""
    return list(accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0))


async def drive(
    server: Server,
    jobs: Sequence[Job],
    arrivals: Sequence[float] | None = None,
    settings: Settings | None = None,
    *,
    stream: bool = True,
    progress: bool = False,
    timeout: float | None = None,
) -> list[Trace]:
    """Sends each job at its arrival time, or all at once without `arrivals`.

    This is an open loop: no request waits for another, so a slow server does not lower the rate.
    """

    async def run(job: Job, arrival: float) -> Trace:
        # Latency counts from the scheduled time, so that a late send cannot hide queueing delay.
        trace = Trace(len(job.prompt), job.max_tokens, arrival)
        await asyncio.sleep(arrival - clock())
        on_chunk = (lambda: trace.message_times.append(clock())) if stream else None
        try:
            async with asyncio.timeout(timeout):
                trace.output_tokens = await server.run(job, settings or {}, on_chunk)
        except TimeoutError:
            trace.error = f"no whole answer in {timeout:g} s (--timeout)"
        except Error as error:
            trace.error = str(error)
        trace.ended = clock()
        bar.update()
        return trace

    def clock() -> float:
        return time.perf_counter() - start

    with tqdm(total=len(jobs), unit="request", disable=not progress, leave=False) as bar:
        start = time.perf_counter()
        return await asyncio.gather(*map(run, jobs, arrivals or [0.0] * len(jobs)))
