"""Whole servers with random weights, through gRPC: the start, one stream, chat and long prompts.

A cold start has an empty Triton cache, and so compiles and tunes. A warm start follows. Both find
the weights in the page cache.
"""

import gc
import os
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import torch

from benchmarks import engines, processes
from benchmarks.gpu import model_folders
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.random_models import LLAMA_8B, QWEN_600M, QWEN_MOE, TOY, TOY_MOE, Shape
from benchmarks.gpu.steps import fitted
from octavo.bench import servers
from octavo.bench.driver import Trace
from octavo.bench.loads import LOADS, Load

# Each server's model and options.
SERVERS: dict[str, tuple[Shape, dict[str, str]]] = {
    "bfloat16": (LLAMA_8B, {}),
    "deterministic": (LLAMA_8B, {"OCTAVO_DETERMINISTIC": "1"}),
    "fp8": (LLAMA_8B, {"OCTAVO_QUANTIZATION": "fp8"}),
    "int4": (LLAMA_8B, {"OCTAVO_QUANTIZATION": "int4"}),
    "small": (QWEN_600M, {}),
    "experts": (QWEN_MOE, {}),
}
# Each load, and its number of requests. They are all sent at once.
_SINGLE = Load([(512, 256)]), 1
_CHAT = LOADS["chat"], 512
_PROMPTS = Load([(8192, 1)]), 12
_TOY_LOAD = Load([(3, 3)]), 1
_CACHE_BLOCKS = 1024  # that a card must have room for, beside the weights


class Figures(NamedTuple):
    """One server's measurements."""

    cold_start: float  # seconds
    warm_start: float
    single: float  # tokens a second, after the first
    chat: float  # output tokens a second
    prompts: float  # prompt tokens a second
    floor: float  # one stream's tokens a second, if it only read its weights once in 16 bits


@contextmanager
def started(bench: Bench, folder: Path) -> Iterator[tuple[str, float]]:
    """A server's address, and the seconds until it had answered a request."""
    options = {"backend": "triton", "dtype": str(bench.backend.dtype).removeprefix("torch.")}
    if bench.is_toy:
        options |= {"num_blocks": 8, "max_num_batched_tokens": 8}
    began = time.perf_counter()
    with processes.octavo(
        "serve", folder, max_model_len=64 if bench.is_toy else 16384, **options
    ) as server:
        server.events("ready")
        address = server.events("listening")[0]["grpc"]
        run(address, Load([(1, 1)]), 1)
        yield address, time.perf_counter() - began


def run(address: str, load: Load, count: int, stream: bool = False) -> list[Trace]:
    jobs = load.jobs(random.Random(f"{load} {count}"), count, vocab_size=TOY.vocab_size)
    return engines.run(servers.octavo(address), jobs, stream=stream, temperature=1)


def measure(bench: Bench, shape: Shape, folder: Path, settings: dict[str, str]) -> Figures:
    single, chat, prompts = [_TOY_LOAD] * 3 if bench.is_toy else (_SINGLE, _CHAT, _PROMPTS)
    with (
        TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, settings, TRITON_CACHE_DIR=cache),
    ):
        with started(bench, folder) as (_, cold):
            pass
        with started(bench, folder) as (address, warm):
            (one,) = run(address, *single, stream=True)
            chats, long = run(address, *chat), run(address, *prompts)
    return Figures(
        cold,
        warm,
        single=(one.output_tokens - 1) / (one.ended - one.message_times[0]),
        chat=sum(each.output_tokens for each in chats) / engines.seconds_of(chats),
        prompts=sum(each.prompt_tokens for each in long) / engines.seconds_of(long),
        floor=bench.bandwidth
        / 2
        / (shape.num_hidden_layers * shape.active_weights + shape.head_weights),
    )


def report(bench: Bench, names: Sequence[str] = tuple(SERVERS)) -> None:
    columns = "cold, s", "warm, s", "one stream", "chat", "prompts", "stream's floor"
    print(f"{'Starts, and then tokens a second':44}" + "".join(f"{name:>15}" for name in columns))
    found = {}
    for whole, own in groupby(names, lambda name: SERVERS[name][0]):
        toy = TOY_MOE if whole.experts else TOY
        shape = toy if bench.is_toy else fitted(whole, _CACHE_BLOCKS)
        with TemporaryDirectory() as folder:
            model_folders.write(Path(folder), shape, **bench.like)
            gc.collect()
            torch.cuda.empty_cache()
            for name in own:
                found[name] = figures = measure(bench, shape, Path(folder), SERVERS[name][1])
                label = f"{name}: {shape.name}, {shape.num_hidden_layers} layers"
                print(f"{label:44}" + "".join(f"{each:15,.1f}" for each in figures), flush=True)
    report_targets(bench, found)


def report_targets(bench: Bench, found: dict[str, Figures]) -> None:
    def ratio(name: str, field: str, base: str, base_field: str | None = None) -> float | None:
        if name not in found or base not in found:
            return None
        return getattr(found[name], field) / getattr(found[base], base_field or field)

    def verdict(
        target: str, value: float | None, least: float = 0, most: float = torch.inf
    ) -> None:
        figure = None if value is None else f"{value:.2f}"
        bench.verdict(target, figure, value is not None and least <= value <= most)

    for name, most in (("bfloat16", 1.15), ("small", 2), ("experts", 2)):
        target = f"one stream of {SERVERS[name][0].name} within {most} times its floor"
        verdict(target, ratio(name, "floor", name, "single"), most=most)
    verdict("one stream in 4 bits at 2.5 times bfloat16", ratio("int4", "single", "bfloat16"), 2.5)
    verdict("FP8 prompts at 1.5 times bfloat16", ratio("fp8", "prompts", "bfloat16"), 1.5)
    shares = [ratio("deterministic", load, "bfloat16") for load in ("single", "chat", "prompts")]
    worst = None if None in shares else min(shares)
    verdict("deterministic at 0.9 times the default, on every load", worst, 0.9)
    warm = found["bfloat16"].warm_start if "bfloat16" in found else None
    verdict("a warm start of 8B within 15 s", warm, most=15)
