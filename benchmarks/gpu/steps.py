"""Whole steps beside their floors: the longer of reading memory once, and of the arithmetic."""

import gc
from functools import partial

import torch

from benchmarks.gpu import bench as loads
from benchmarks.gpu import random_models
from benchmarks.gpu.bench import Bench, Load
from benchmarks.gpu.random_models import BLOCK_SIZE, Shape
from octavo_common import wire
from octavo_kernels.interface.sampling import samples_tensor

LOADS = [loads.DECODE, loads.ONE_DECODE, loads.DRAFTS, loads.LONG_MIXED, loads.MIXED]
LOADS += [loads.SHORT_PROMPTS, loads.PROMPT]
# Temperature, top_k and top_p.
FILTERS = {"greedy": (0, 0, 1), "no filter": (1, 0, 1), "top-p": (1, 0, 0.9), "both": (1, 50, 0.9)}
_SPARE_BYTES = 5 << 30  # for the head, activations and graphs


def floor_seconds(bench: Bench, shape: Shape, load: Load) -> float:
    """Products and attention take turns, so each has its own floor."""
    layers = shape.num_hidden_layers
    tokens = sum(part.count * part.length for part in load.parts)
    samples = sum(part.count for part in load.parts)
    work = [
        (2 * layers * shape.layer_weights, 2 * layers * shape.layer_weights * tokens),
        (2 * shape.head_weights, 2 * shape.head_weights * samples),
        (layers * load.kv_bytes(shape), layers * load.attention_flop(shape)),
    ]
    return sum(max(size / bench.bandwidth, flop / bench.flops) for size, flop in work)


def fitted(shape: Shape, num_blocks: int) -> Shape:
    """The shape, with fewer layers if the card cannot hold them all."""
    if not torch.cuda.is_available():
        return shape
    gc.collect()
    torch.cuda.empty_cache()
    layer_bytes = 2 * (shape.layer_weights + num_blocks * BLOCK_SIZE * shape.kv_values)
    fitting = max(1, (torch.cuda.mem_get_info()[0] - _SPARE_BYTES) // layer_bytes)
    return shape._replace(num_hidden_layers=min(shape.num_hidden_layers, fitting))


def report_steps(bench: Bench, whole: Shape) -> float:
    """Returns the first load's time over its floor."""
    sized = list(map(bench.sized, LOADS))
    num_blocks = max(load.num_blocks for load in sized)
    max_len = max(part.context for load in sized for part in load.parts)
    shape = fitted(whole, num_blocks)
    runner = random_models.runner(
        bench.new_backend(), shape, max_len=max_len, num_blocks=num_blocks, max_num_seqs=64
    )
    runner.cache.blocks.normal_()
    graphs = runner.forward_graphs
    layers = f"{shape.num_hidden_layers} of its {whole.num_hidden_layers} layers"
    print(f"Steps of {shape.name}, with {layers}, in ms:")
    columns = "ours", "floor", "times the floor", "graph", "without graphs"
    print(f"{'':36}" + "".join(f"{name:>16}" for name in columns))
    ratios = []
    for load in sized:
        step = load.step()
        graphs.replayed.clear()
        assert (wire.ints(runner.start(step).result().token_ids) >= 0).all(), "logits not finite"
        bucket = next(iter(graphs.replayed), "none")
        taken = bench.seconds(partial(runner.start, step))
        runner.forward_graphs = None
        eager = bench.seconds(partial(runner.start, step))
        runner.forward_graphs = graphs
        floor = floor_seconds(bench, shape, load)
        ratios.append(taken / floor)
        cells = [f"{x:.2f}" for x in (taken * 1e3, floor * 1e3, ratios[-1])]
        cells += [bucket, f"{eager * 1e3:.2f}"]
        print(f"{load.name:36}" + "".join(f"{cell:>16}" for cell in cells))
    return ratios[0]


def sampler_seconds(bench: Bench, temperature: float, top_k: int, top_p: float) -> float:
    """The seconds for 256 rows of logits that were rounded to 16 bits, as the head's are."""
    torch.manual_seed(0)
    rows = 2 if bench.is_toy else 256
    vocab_size = bench.shapes[0].vocab_size
    logits = (3 * torch.randn(rows, vocab_size, **bench.like)).float()
    sample = wire.Sample(temperature=temperature, top_k=top_k, top_p=top_p, draw=0.5)
    samples = samples_tensor([sample] * rows, logits.device)
    return bench.replayed_seconds(partial(bench.backend.sample, logits, vocab_size, samples))


def report(bench: Bench) -> None:
    ratio, *_ = [report_steps(bench, shape) for shape in bench.shapes]
    times = [f"{name} {sampler_seconds(bench, *each) * 1e3:.3f}" for name, each in FILTERS.items()]
    print(f"Sampling 256 rows, in ms: {', '.join(times)}")
    target = "an 8B decode step at batch 64 within 1.25 times its floor"
    bench.verdict(target, f"{ratio:.2f}", ratio <= 1.25)
