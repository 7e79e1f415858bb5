"""Measures a worker's peak memory with quantised weights, as it loads them and as it serves."""

import argparse
import random
import time

from benchmarks import engines, hardware, processes
from benchmarks.footprint import megabytes
from octavo.bench.loads import Load
from octavo.connection import open_channel
from octavo_common.protos import admin_pb2, admin_pb2_grpc
from octavo_scheduler.config import DEFAULT_MODEL

NUM_BLOCKS = 64
LOAD = Load([(300, 20)] * 8)  # it fills the cache, and takes the largest steps
BITS = {"int8": 8.5, "int4": 4.5, "fp8": 8}  # of a layer's weight; the embeddings are int8


def report(name: str, weight_bytes: float, kv_bytes: int, model: object, **options: object) -> None:
    start = time.perf_counter()
    with processes.octavo("serve", model, num_blocks=NUM_BLOCKS, **options) as server:
        address = server.events("ready")[0]["grpc"]
        seconds = time.perf_counter() - start
        with open_channel(address) as channel:
            stats = admin_pb2_grpc.AdminServiceStub(channel).GetStats(admin_pb2.GetStatsRequest())
        pid = stats.workers[0].pid
        loading = megabytes(pid) - megabytes(pid, "RssFile")
        engines.octavo(address)(LOAD.jobs(random.Random(0)))
        libraries = megabytes(pid, "RssFile")
        serving = megabytes(pid) - libraries - NUM_BLOCKS * 16 * kv_bytes / 1e6
    weights = weight_bytes / 1e6
    print(
        f"{name:8}{weights:8.0f}{loading - weights:9.0f}{serving - weights:9.0f}"
        f"{libraries:11.0f}{seconds:9.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Llama with tied embeddings")
    model = parser.parse_args().model
    size = hardware.ModelSize.of(model)
    print("MB: the weights; the peak beyond them, the cache and the libraries' mapped pages; those")
    print(f"{'':8} weights  loading  serving  libraries  seconds to ready")
    for name in engines.GGUF_TYPES:
        file = engines.gguf_file(model, name)
        report(name, hardware.ModelSize.of(model, file).weight_bytes, size.kv_bytes, file)
    for name, bits in BITS.items():
        weight_bits = bits * size.layer_weights + BITS["int8"] * size.head_weights
        report(name, weight_bits / 8, size.kv_bytes, model, quantization=name)


if __name__ == "__main__":
    main()
