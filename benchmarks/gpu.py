"""Measures the triton back end beside its card's own ceilings, on random weights."""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import transformers

from benchmarks.steps import Steps
from octavo_common.protos.worker_pb2 import Assignment, Model
from octavo_kernels import selection
from octavo_kernels.interface import AttentionLayer, Backend
from octavo_worker import models
from octavo_worker.execution.runner import Runner
from octavo_worker.execution.shard import Shard
from octavo_worker.loading.layer_loader import LayerLoader

# Family, layers, width, MLP width, heads, KV heads, head size, vocabulary.
SHAPES = {
    "Llama-3.1-8B": ("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "Qwen3-0.6B": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151936),
}
TOY = {"toy": ("qwen3", 1, 32, 32, 2, 1, 16, 64)}
SETTINGS = [
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
]
BLOCK_SIZE = 16


class RandomCheckpoint:
    """Stands in for a checkpoint, and makes each tensor that the model asks for."""

    def __init__(self, backend: Backend) -> None:
        self._like = {"device": backend.device, "dtype": backend.dtype}
        self.num_values = 0

    def has_weight(self, module: str) -> bool:
        return module != "lm_head"

    def quantized(self, *_: object) -> None:
        """All of its weights are plain."""

    def tensor(self, name: str, *shape: int, part: object = None) -> torch.Tensor:
        self.num_values += math.prod(shape)
        return torch.randn(shape, **self._like) * 0.02 + (len(shape) == 1)


def seconds(run: Callable[[], object], repeats: int) -> float:
    """For one call: the median of three runs, after one that warms up."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times[1:])


def ceilings(backend: Backend, side: int, repeats: int) -> tuple[float, float]:
    """Bytes a second read and written by a copy, and FLOP a second in a matrix product."""
    source, target = torch.randn(2, 4 * side, side, device=backend.device, dtype=backend.dtype)
    square = source[:side]
    bandwidth = 2 * source.nbytes / seconds(lambda: target.copy_(source), repeats)
    return bandwidth, 2 * side**3 / seconds(lambda: square @ square, repeats)


def measure(backend: Backend, shape: tuple, batch: int, context: int, repeats: int) -> None:
    bandwidth, flops = ceilings(backend, 8 * context, repeats)
    print(f"  ceilings: copy {bandwidth / 1e9:.0f} GB/s, products {flops / 1e12:.0f} TFLOP/s")
    family, *sizes = shape
    settings = dict(zip(SETTINGS, sizes, strict=True)) | {"tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(family, **settings).to_dict()
    checkpoint = RandomCheckpoint(backend)
    model = models.FAMILIES[family](config, LayerLoader(checkpoint, backend, Shard()))
    model.set_max_len(context)
    assignment = Assignment(
        model=Model(vocab_size=config["vocab_size"]), block_size=BLOCK_SIZE, max_num_seqs=batch
    )
    steps = Steps(batch, context, BLOCK_SIZE)
    runner = Runner(backend, model, Shard(), assignment, num_blocks=steps.num_blocks)
    runner.cache.blocks.normal_()
    sequence_bytes = backend.block_bytes(model.shape, context)

    attend = runner.cache.attention(steps.batch(backend.device))
    heads = model.shape
    width = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_size
    qkv = torch.randn(batch, width, device=backend.device, dtype=backend.dtype)
    layers = [AttentionLayer(index, 0.1) for index in range(heads.num_layers)]
    every_layer = backend.capture(lambda: [attend(layer, qkv) for layer in layers][-1])
    rate = batch * sequence_bytes / seconds(every_layer, repeats)
    print(
        f"  decode attention, {batch} x {context} tokens: {rate / 1e9:.0f} GB/s, "
        f"{rate / bandwidth:.0%} of a copy"
    )

    for size in (1, batch):
        taken = seconds(partial(runner.start, steps.decode(size)), repeats)
        floor = (checkpoint.num_values * backend.dtype.itemsize + size * sequence_bytes) / bandwidth
        print(
            f"  decode step, batch {size}: {taken * 1e3:.2f} ms, {size / taken:.0f} tokens/s, "
            f"{taken / floor:.2f} times its memory floor"
        )
    sampled = seconds(partial(runner.start, steps.decode(batch, 0.8, 0.95)), repeats)
    print(f"  the same with top-p sampling: {sampled / taken:.2f} times as long")
    step = steps.prefill(2)
    rate = 2 * context / seconds(lambda: runner.start(step), repeats)
    body = checkpoint.num_values - config["vocab_size"] * config["hidden_size"]
    print(f"  prefill: {rate:.0f} tokens/s, {2 * body * rate / flops:.0%} of the products' ceiling")
    assert (np.frombuffer(runner.start(step).result().token_ids, np.int32) >= 0).all()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--toy", action="store_true", help="only check that this script runs")
    options = parser.parse_args()
    device = selection.default_device("triton")
    if device.type != "cuda" and not options.toy:
        raise SystemExit("No GPU found.")
    for name, shape in (TOY if options.toy else SHAPES).items():
        backend = selection.create(
            "triton",
            device,
            threads=1,
            stored_dtype=torch.bfloat16,
            deterministic=options.deterministic,
        )
        print(f"{name} on {backend.numerics}")
        measure(backend, shape, *((2, 16, 1) if options.toy else (64, 1024, 20)))


if __name__ == "__main__":
    main()
