"""Sends a load, and notes when each piece of each answer came."""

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
    """One request. Times are seconds from the start of the run."""

    prompt_tokens: int
    max_tokens: int
    sent: float
    pieces: list[float] = field(default_factory=list)
    ended: float = 0.0
    output_tokens: int = 0
    error: str = ""


def poisson_arrivals(count: int, rate: float, rng: random.Random) -> list[float]:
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
    """With no `arrivals`, all at once. None waits for another, so a slow server gets no respite."""

    async def run(job: Job, arrival: float) -> Trace:
        # Counted from when it was due, so that a client that lags cannot flatter the server.
        trace = Trace(len(job.prompt), job.max_tokens, arrival)
        await asyncio.sleep(arrival - clock())
        heard = (lambda: trace.pieces.append(clock())) if stream else None
        try:
            async with asyncio.timeout(timeout):
                trace.output_tokens = await server.run(job, settings or {}, heard)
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
