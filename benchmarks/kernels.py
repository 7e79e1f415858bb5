"""Times the cpu back end without a scheduler: decode attention alone, and where a step goes."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchmarks import engines, hardware
from benchmarks.steps import Steps, with_states
from octavo_common import logs
from octavo_common.protos.worker_pb2 import Assignment, Step
from octavo_kernels.interface.cache import AttentionLayer, Batch
from octavo_scheduler.config import DEFAULT_MODEL, SchedulerConfig
from octavo_scheduler.frontend import model as served
from octavo_worker.config import WorkerConfig
from octavo_worker.device.shard import Shard
from octavo_worker.execution.runner import Runner
from octavo_worker.rank import Rank

SLOTS = 32 * 1024
CPU = torch.device("cpu")


def load_rank(
    model: str,
    block_size: int = 16,
    quantization: str | None = None,
    tokenizer: str | None = None,
    **options: object,
) -> Rank:
    logs.configure("benchmark", "warning")
    config = WorkerConfig(**{"backend": "cpu", "num_blocks": SLOTS // block_size} | options)
    rank = Rank(config, CPU, Shard())
    spec = served.load(SchedulerConfig(model, tokenizer=tokenizer, quantization=quantization)).spec
    rank.prepare(Assignment(model=spec, block_size=block_size, max_num_seqs=256, swapping=True))
    rank.runner.cache.blocks.view(torch.uint8).fill_(0x30)  # untouched memory is one page of zeros
    return rank


def medians(*runs: Callable[[], object], repeats: int = 9) -> list[float]:
    """Each function's median seconds.

    The functions run in turn, so that noise affects all alike.
    """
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
    qkv = torch.ones(len(batch.positions), AttentionLayer(0, 0.1).columns(shape.layers[0]).width)
    for index in range(len(shape.layers)):
        attend(AttentionLayer(index, 0.1), qkv)


def report_attention(rank: Rank, size: hardware.ModelSize, best: hardware.Ceilings) -> None:
    batches = [Steps(32, 1024, 16, shuffled).batch(rank.runner.cache) for shuffled in (True, False)]
    runs = [partial(attend_in_every_layer, rank.runner, batch) for batch in batches]
    shuffled, consecutive = (SLOTS * size.kv_bytes / each for each in medians(*runs, repeats=25))
    print(
        f"decode attention, 32 x 1,024 tokens in shuffled blocks: {shuffled / 1e9:.1f} GB/s, "
        f"{shuffled / best.bandwidth:.0%} of the bandwidth, "
        f"{shuffled / consecutive:.0%} of its speed on consecutive blocks"
    )


def profile(rank: Rank, step: Step) -> list[float]:
    """The milliseconds of a step: in all, and in products, attention, recurrence and sampling."""
    runtime = rank.backend.runtime

    def clocks() -> tuple[float, ...]:
        kernels = runtime.product_seconds, runtime.attention_seconds, runtime.recurrence_seconds
        return time.perf_counter(), *kernels, runtime.sampling_seconds

    before = clocks()
    rank.start(step).result()
    return [1000 * (end - start) for start, end in zip(before, clocks(), strict=True)]


def report_profile(rank: Rank, size: hardware.ModelSize, best: hardware.Ceilings) -> None:
    columns = "all  products (floor) attention (floor) recurrence (floor) sampling  other"
    print(f"{'ms for a step of':26}{columns}")
    for count, length, context, temperature in (
        *((count, 1, 400, 0) for count in (1, 2, 4, 8, 16, 32)),
        (32, 1, 400, 0.8),
        (1, 256, 256, 0),
        (1, 256, 1024, 0),
        (1, 256, 8000, 0),
    ):
        steps = Steps(count, context, 16)
        step = steps.chunks(count, length, temperature, 0.95)
        if state_blocks := rank.runner.cache.state_blocks:
            with_states(step, state_blocks, steps.num_blocks)
        rank.start(step).result()
        step.ClearField("new_tables")  # the scheduler sends a sequence's table only once
        profiles = []
        while len(profiles) < 5 or sum(total for total, *_ in profiles) < 2000:
            profiles.append(profile(rank, step))
        parts = np.median(profiles, axis=0)
        other = statistics.median(total - sum(kernels) for total, *kernels in profiles)
        products = max(
            size.product_seconds(best, count * length, count), size.weight_bytes / best.bandwidth
        )
        attention = count * max(
            size.attention_flops * length * (context - length / 2) / best.flops,
            size.kv_bytes * context / best.bandwidth,
        )
        recurrence = count * max(
            size.recurrence_seconds(best, length), 4 * size.state_floats / best.bandwidth
        )
        name = f"{count} x {length} of {context}{', top-p' if temperature else ''}"
        print(
            f"{name:23}{parts[0]:6.1f}{parts[1]:10.1f}{1000 * products:8.1f}{parts[2]:10.1f}"
            f"{1000 * attention:8.1f}{parts[3]:11.1f}{1000 * recurrence:8.1f}"
            f"{parts[4]:9.1f}{other:7.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Llama's Hugging Face name")
    parser.add_argument("--instruction-set", default="auto")
    parser.add_argument("--compute-dtype", default="auto")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument(
        "--weights", choices=engines.GGUF_FILES, help="those of the peers' GGUF file"
    )
    options = vars(parser.parse_args())
    model, weights = options.pop("model"), options.pop("weights")
    gguf = engines.gguf_file(model, weights) if weights else None
    rank = load_rank(str(gguf or model), num_blocks=3 * SLOTS // 16, **options)  # with any states
    kv_bytes = rank.backend.block_layout(rank.runner.model.shape, 1).block_bytes
    size = hardware.ModelSize.of(model, gguf)._replace(kv_bytes=kv_bytes)
    best = hardware.measure_ceilings(rank.backend.instruction_set)
    print(f"{gguf or model} ({rank.backend.numerics}) on {best}")
    if len(rank.runner.model.shape.kv_groups) == 1 and not size.state_floats:
        report_attention(rank, size, best)
    report_profile(rank, size, best)


if __name__ == "__main__":
    main()
