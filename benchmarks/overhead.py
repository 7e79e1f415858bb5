"""The share of a load's time that a CPU worker spends on Python, sockets and waiting.

That share is all the time outside the products, attention and sampling, so it includes the norms.
The scheduler and the front end take their processor time from the kernels, so that is given too.
"""

import argparse
import random
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks import baseline, engines, processes
from octavo.bench.loads import LOADS, Job

# A worker of any commit, which logs its kernels' seconds when it gets SIGURG.
_WORKER = """
import functools, gc, signal, structlog
from octavo import cli

@functools.cache
def backend():
    return next(each for each in gc.get_objects() if type(each).__name__ == "CpuBackend")

def log_kernel_seconds(*_):
    runtime = backend().runtime
    seconds = runtime.product_seconds + runtime.attention_seconds + runtime.sampling_seconds
    structlog.get_logger().info("kernels timed", seconds=seconds)

signal.signal(signal.SIGURG, log_kernel_seconds)
cli.main()
"""


class Seconds(NamedTuple):
    total: float
    outside_kernels: float
    scheduler: float  # of processor time
    frontend: float


Timer = Callable[[Sequence[Job]], Seconds]


@contextmanager
def timer(python: Path | None) -> Iterator[Timer]:
    """Starts a scheduler and a worker, linked as under `octavo serve`."""
    with ExitStack() as stack:
        link = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/link"
        server = stack.enter_context(processes.octavo("scheduler", python=python, worker_bind=link))
        address = server.events("listening")[0]["grpc"]
        flags = ["worker", f"--scheduler={link}", "--kv-cache-size=1GiB"]
        command = [python or sys.executable, "-P", "-c", _WORKER, *flags]
        worker = processes.Process(psutil.Popen(command, stderr=subprocess.PIPE))
        stack.callback(worker.popen.kill)
        server.events("worker joined")
        readings = count(1)

        def kernel_seconds() -> float:
            worker.popen.send_signal(signal.SIGURG)
            return worker.events("kernels timed", next(readings))[-1]["seconds"]

        def clocks() -> np.ndarray:
            others = server.popen, *server.popen.children()
            return np.array([kernel_seconds(), *(sum(each.cpu_times()[:2]) for each in others)])

        def run(jobs: Sequence[Job]) -> Seconds:
            before = clocks()
            total = engines.octavo(address)(jobs)
            kernels, scheduler, frontend = clocks() - before
            return Seconds(total, total - kernels, scheduler, frontend)

        run(engines.WARM_UP)
        yield run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs="*", help="to time in turn with this checkout")
    parser.add_argument("--load", choices=LOADS, default="single")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    pythons = {"this checkout": None} | {each: baseline.python_of(each) for each in options.commits}
    load = LOADS[options.load]
    rng = random.Random(0)
    with ExitStack() as stack:
        timers = [stack.enter_context(timer(python)) for python in pythons.values()]
        rounds = [[run(load.jobs(rng)) for run in timers] for _ in range(options.repeats)]
    tokens = sum(output for _, output in load.lengths)
    for name, runs in zip(pythons, zip(*rounds, strict=True), strict=True):
        shares = sorted(each.outside_kernels / each.total for each in runs)
        rate = tokens / statistics.median(each.total for each in runs)
        micros = Seconds(*np.mean(runs, axis=0) / tokens * 1e6)
        print(
            f"{name}: {statistics.median(shares):.1%} outside the kernels "
            f"(from {shares[0]:.1%} to {shares[-1]:.1%}), at {rate:.0f} tokens/s; for each token, "
            f"{micros.outside_kernels:.0f} µs outside them, {micros.scheduler:.0f} µs in the "
            f"scheduler and {micros.frontend:.0f} µs in the front end"
        )


if __name__ == "__main__":
    main()
