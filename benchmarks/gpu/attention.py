"""Our attention beside torch's own, and beside the card's ceilings.

Our kernel reads shuffled blocks, and also writes the step's keys and values. torch's kernels read
contiguous keys and values, so they take only loads whose sequences are all alike.
"""

import warnings
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu import bench as loads
from benchmarks.gpu.bench import Bench, Load
from benchmarks.gpu.random_models import BLOCK_SIZE, Shape
from benchmarks.steps import staged_batch
from octavo_kernels.interface.cache import AttentionLayer
from octavo_kernels.triton.attention_tiles import Tiles

PEERS = {"FlashAttention": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
LOADS = [loads.DECODE, loads.ONE_DECODE, loads.LONG_DECODE, loads.UNEVEN_DECODE, loads.DRAFTS]
LOADS += [loads.PROMPT, loads.SHORT_PROMPTS, loads.LATE_CHUNK, loads.LONG_MIXED, loads.MIXED]
LARGE_HEADS = [
    Shape("Qwen3.5-9B, heads of 256", "", 0, 0, 0, 16, 4, 256, 0),
    Shape("Gemma-4-31B, heads of 512", "", 0, 0, 0, 32, 4, 512, 0),
]
_LAYERS = 4  # run in turn, so that a long context is not found in the L2 cache


def our_attention(
    bench: Bench, shape: Shape, load: Load, tiles: Tiles | None = None
) -> tuple[float, torch.Tensor]:
    """The seconds of one layer, and its output on inputs that are always the same."""
    torch.manual_seed(0)
    whole = shape.attention(1 if bench.is_toy else _LAYERS)
    cache = bench.backend.kv_cache(whole, load.num_blocks, BLOCK_SIZE)
    ((heads, kernels),) = cache.kernels.items()
    kernels.tiles = tiles or kernels.tiles
    cache.blocks.normal_()
    batch = staged_batch(cache, load.step())
    attend = cache.attention(batch)
    width = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_size
    qkv = torch.randn(len(batch.positions), width, **bench.like)
    layers = [AttentionLayer(index, heads.head_size**-0.5) for index in range(len(whole.layers))]
    return _seconds_each(bench, [lambda each=each: attend(each, qkv) for each in layers]), attend(
        layers[0], qkv
    )


def torchs_attention(bench: Bench, shape: Shape, load: Load, kind: SDPBackend) -> float | None:
    """The seconds of one layer, or None if that kernel does not support the load."""
    (count, length, context), *others = load.parts
    if others or length not in (1, context):
        return None
    query = torch.randn(count, shape.num_attention_heads, length, shape.head_dim, **bench.like)
    sizes = (count, shape.num_key_value_heads, context, shape.head_dim)
    layers = torch.randn(_LAYERS, 2, *sizes, **bench.like)
    options = {"is_causal": length > 1, "enable_gqa": True}
    runs = [lambda kv=kv: scaled_dot_product_attention(query, *kv, **options) for kv in layers]
    with sdpa_kernel(kind), warnings.catch_warnings(action="ignore"):
        try:
            runs[0]()
        except RuntimeError:  # it has no kernel for this card or this shape
            return None
        return _seconds_each(bench, runs)


def _seconds_each(bench: Bench, runs: list[Callable[[], torch.Tensor]]) -> float:
    return bench.replayed_seconds(lambda: [run() for run in runs][-1]) / len(runs)


def report_large_heads(bench: Bench) -> None:
    for shape in [] if bench.is_toy else LARGE_HEADS:
        decode, prompt = (
            our_attention(bench, shape, load)[0] for load in (loads.DECODE, loads.PROMPT)
        )
        print(
            f"{shape.name}: {loads.DECODE.name} in {decode * 1e6:.0f}, "
            f"{loads.DECODE.kv_bytes(shape) / decode / bench.bandwidth:.0%} of a copy; "
            f"{loads.PROMPT.name} in {prompt * 1e6:.0f}, "
            f"{loads.PROMPT.attention_flop(shape) / prompt / bench.flops:.0%} of products"
        )


def report(bench: Bench) -> None:
    shape = bench.shapes[0]
    print(f"One layer's attention of {shape.name}, in microseconds:")
    columns = ["ours", "of a copy", "of products", *PEERS]
    print(f"{'':36}" + "".join(f"{name:>16}" for name in columns))
    of_copy = {}
    flops = {}
    for load in map(bench.sized, LOADS):
        ours, _ = our_attention(bench, shape, load)
        peers = [torchs_attention(bench, shape, load, kind) for kind in PEERS.values()]
        of_copy[load.name] = load.kv_bytes(shape) / ours / bench.bandwidth
        flops[load.name] = load.attention_flop(shape) / ours
        of_products = flops[load.name] / bench.flops
        cells = [f"{ours * 1e6:.1f}", f"{of_copy[load.name]:.0%}", f"{of_products:.0%}"]
        cells += [f"{each * 1e6:.1f}" if each else "-" for each in peers]
        print(f"{load.name:36}" + "".join(f"{cell:>16}" for cell in cells))
    report_large_heads(bench)
    share = of_copy[loads.DECODE.name]
    bench.verdict("decode attention at 80% of a copy's bandwidth", f"{share:.0%}", share >= 0.8)
    rate = flops[loads.PROMPT.name] / 1e12
    bench.verdict("prompt attention at 550 TFLOP/s, on an H100 or H200", f"{rate:.0f}", rate >= 550)
