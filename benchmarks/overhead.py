"""The share of a load's time that a CPU worker spends on Python, sockets and waiting.

That share is all the time outside the products, attention and sampling, so it includes the norms.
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
Timer = Callable[[Sequence[Job]], tuple[float, float]]  # gives all the seconds, and the kernels'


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

        def run(jobs: Sequence[Job]) -> tuple[float, float]:
            before = kernel_seconds()
            return engines.octavo(address)(jobs), kernel_seconds() - before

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
        shares = sorted(1 - kernels / seconds for seconds, kernels in runs)
        rate = tokens / statistics.median(seconds for seconds, _ in runs)
        print(
            f"{name}: {statistics.median(shares):.1%} outside the kernels "
            f"(from {shares[0]:.1%} to {shares[-1]:.1%}), at {rate:.0f} tokens/s"
        )


if __name__ == "__main__":
    main()
