"""Measures the time from launch to ready, and the worker's peak memory."""

import random
import time
from pathlib import Path

from benchmarks import engines
from octavo import Client, launcher
from octavo.bench.loads import LOADS
from octavo.connection import open_channel
from octavo_common.protos import admin_pb2, admin_pb2_grpc
from octavo_scheduler.config import DEFAULT_MODEL

# One sequence of the model's full context. It fills, as untouched pages would flatter the figure.
CACHE_BYTES = 180 << 20


def peak(address: str) -> str:
    with open_channel(address) as channel:
        stats = admin_pb2_grpc.AdminServiceStub(channel).GetStats(admin_pb2.GetStatsRequest())
    assert stats.num_preemptions, "the cache never filled"
    status = Path(f"/proc/{stats.workers[0].pid}/status").read_text()
    return f"{(int(status.split('VmHWM:')[1].split()[0]) * 1024 - CACHE_BYTES) / 1e6:.0f} MB"


def main() -> None:
    start = time.perf_counter()
    options = launcher.private_options(DEFAULT_MODEL) | {"kv_cache_size": CACHE_BYTES}
    with launcher.launch(options) as server, Client(server.address) as client:
        print(f"ready in {time.perf_counter() - start:.1f} s")
        engines.octavo(server.address)(LOADS["chat"].jobs(random.Random(0)))
        print(f"worker's peak memory beyond its KV cache, after chat: {peak(server.address)}")
        length = client.model_info().max_model_len
        client.generate(range(length), max_tokens=0, prompt_logprobs=True)
        print(f"and after the logprobs of a prompt of {length} tokens: {peak(server.address)}")


if __name__ == "__main__":
    main()
