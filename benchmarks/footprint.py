"""Measures the time from launch to ready, and each process's peak memory."""

import argparse
import random
import statistics
import time
from pathlib import Path

from benchmarks import baseline, engines, processes
from octavo import Client
from octavo.bench.loads import LOADS
from octavo.connection import open_channel
from octavo_common.protos import admin_pb2, admin_pb2_grpc

# One sequence of the model's full context. The run fills the cache, since untouched pages take no
# memory.
CACHE_BYTES = 180 << 20
STARTS = 7


def seconds_to_ready(python: Path | None) -> float:
    start = time.perf_counter()
    with processes.octavo(
        "serve", python=python, speculation="auto", kv_cache_size=CACHE_BYTES
    ) as server:
        server.events("ready")
        return time.perf_counter() - start


def megabytes(pid: int, field: str = "VmHWM") -> float:
    """By default, the process's peak resident size."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def report_memory(server: processes.Process, address: str, moment: str) -> None:
    with open_channel(address) as channel:
        stats = admin_pb2_grpc.AdminServiceStub(channel).GetStats(admin_pb2.GetStatsRequest())
    assert stats.num_preemptions, "the cache never filled"
    worker = stats.workers[0].pid
    (scheduler,) = [child for child in server.popen.children() if child.pid != worker]
    print(
        f"peak memory {moment}: the worker {megabytes(worker) - CACHE_BYTES / 1e6:.0f} MB "
        f"beyond its KV cache, the scheduler {megabytes(scheduler.pid):.0f} MB"
        + "".join(f", a front end {megabytes(c.pid):.0f} MB" for c in scheduler.children())
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", help="measure that commit too, in turn")
    against = parser.parse_args().against
    pythons = {"this checkout": None} | ({against: baseline.python_of(against)} if against else {})
    starts = [[seconds_to_ready(python) for python in pythons.values()] for _ in range(STARTS)]
    for (name, python), seconds in zip(pythons.items(), zip(*starts, strict=True), strict=True):
        print(f"{name}: ready in {statistics.median(seconds):.2f} s")
        with processes.octavo(
            "serve", python=python, speculation="auto", kv_cache_size=CACHE_BYTES
        ) as server:
            address = server.events("ready")[0]["grpc"]
            engines.octavo(address)(LOADS["chat"].jobs(random.Random(0)))
            report_memory(server, address, "after chat")
            with Client(address) as client:
                length = client.model_info().max_model_len
                client.generate(range(length), max_tokens=0, prompt_logprobs=True)
            report_memory(server, address, f"after the logprobs of a prompt of {length} tokens")


if __name__ == "__main__":
    main()
