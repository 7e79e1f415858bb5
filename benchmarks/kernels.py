"""Times the cpu back end without a scheduler: decode attention alone, and where a step goes."""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch

from benchmarks import hardware
from benchmarks.steps import Steps
from octavo_common import logs
from octavo_common.protos.worker_pb2 import Assignment
from octavo_kernels.cpu.backend import CpuBackend
from octavo_kernels.cpu.tape import Tape
from octavo_kernels.interface import AttentionLayer, Batch
from octavo_scheduler.config import DEFAULT_MODEL, SchedulerConfig
from octavo_scheduler.frontend import model as served
from octavo_worker.config import WorkerConfig
from octavo_worker.execution.rank import Rank
from octavo_worker.execution.runner import Runner
from octavo_worker.execution.shard import Shard

SLOTS = 32 * 1024
CPU = torch.device("cpu")


def load_rank(model: str, block_size: int = 16, **options: object) -> Rank:
    logs.configure("benchmark", "warning")
    config = WorkerConfig(backend="cpu", num_blocks=SLOTS // block_size, **options)
    rank = Rank(config, CPU, Shard())
    spec = served.load(SchedulerConfig(model=model)).spec
    rank.prepare(Assignment(model=spec, block_size=block_size, max_num_seqs=256, swapping=True))
    rank.runner.cache.blocks.fill_(0.01)  # untouched pages would all be one page of zeros
    return rank


def medians(*runs: Callable[[], object], repeats: int = 9) -> list[float]:
    """The seconds that each takes. They run in turn, so that noise falls on all alike."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(1 + repeats):
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]


def attend_in_every_layer(runner: Runner, batch: Batch) -> None:
    shape = runner.model.shape
    attend = runner.cache.attention(batch)
    width = (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_size
    qkv = torch.ones(len(batch.positions), width)
    for index in range(shape.num_layers):
        attend(AttentionLayer(index, 0.1), qkv)


def report_attention(rank: Rank, size: hardware.ModelSize, best: hardware.Ceilings) -> None:
    batches = [Steps(32, 1024, 16, shuffled).decode_batch(CPU) for shuffled in (True, False)]
    runs = [partial(attend_in_every_layer, rank.runner, batch) for batch in batches]
    shuffled, consecutive = (SLOTS * size.kv_bytes / each for each in medians(*runs, repeats=25))
    print(
        f"decode attention, 32 x 1,024 tokens in shuffled blocks: {shuffled / 1e9:.1f} GB/s, "
        f"{shuffled / best.bandwidth:.0%} of the bandwidth, "
        f"{shuffled / consecutive:.0%} of its speed on consecutive blocks"
    )


def report_profile(rank: Rank, size: hardware.ModelSize, best: hardware.Ceilings) -> None:
    spent = Counter[str]()

    def timed(name: str, kernel: Callable[..., object], *arguments: object) -> object:
        start = time.perf_counter()
        result = kernel(*arguments)
        spent[name] += time.perf_counter() - start
        return result

    call = Tape.call
    sample = CpuBackend.sample
    print(f"{'ms for a step of':24}  all  products (floor) attention (floor) sampling  other")
    with (
        mock.patch.object(Tape, "call", lambda tape, k: call(tape, partial(timed, k.name, k))),
        mock.patch.object(CpuBackend, "sample", lambda *a: timed("sample", sample, *a)),
    ):
        for count, length, context, temperature in (
            *((count, 1, 400, 0) for count in (1, 2, 4, 8, 16, 32)),
            (32, 1, 400, 0.8),
            (1, 256, 256, 0),
            (1, 256, 1024, 0),
        ):
            step = Steps(count, context, 16).chunks(count, length, temperature, 0.95)
            profiles = []
            for _ in range(10):
                spent.clear()
                timed("all", lambda step=step: rank.start(step).result())
                profiles.append({name: 1000 * seconds for name, seconds in spent.items()})
            ms = sorted(profiles, key=lambda each: each["all"])[len(profiles) // 2]
            parts = [ms["multiply"], ms["attend"], ms["sample"]]
            flops = 2 * count * (length * size.layer_weights + size.head_weights)
            products = max(flops / best.flops, 2 * sum(size[:2]) / best.bandwidth)
            attention = count * max(
                size.attention_flops * length * (context - length / 2) / best.flops,
                size.kv_bytes * context / best.bandwidth,
            )
            name = f"{count} x {length} of {context}{', top-p' if temperature else ''}"
            print(
                f"{name:23}{ms['all']:6.1f}{parts[0]:10.1f}{1000 * products:8.1f}{parts[1]:10.1f}"
                f"{1000 * attention:8.1f}{parts[2]:9.1f}{ms['all'] - sum(parts):7.1f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Llama's Hugging Face name")
    model = parser.parse_args().model
    rank = load_rank(model)
    size = hardware.ModelSize.of(model)
    best = hardware.measure_ceilings()
    print(f"{model} on {best}")
    report_attention(rank, size, best)
    report_profile(rank, size, best)


if __name__ == "__main__":
    main()
