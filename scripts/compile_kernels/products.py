"""Compiles each tile that the tuner may choose, for each kind of weight."""

from operator import itemgetter

import torch

from octavo_kernels.interface.layers import Projection, Weight
from octavo_kernels.quantized import QuantizedRows, QuantizedWeight, WeightType
from octavo_kernels.triton.backend import TritonBackend
from octavo_kernels.triton.experts import Projections
from octavo_kernels.triton.tuning import trial_inputs
from octavo_worker.loading.formats import ggml_types
from scripts.compile_kernels.cards import backend_for

INPUTS = 1024  # enough that a quantised matrix's sums have segments
OUTPUTS = 32


def weights() -> dict[str, Weight]:
    """One weight of each layout. Q4_1 and Q5_1 have the layouts of Q4_K and Q5_K."""
    samples = {}
    for name in sorted(ggml_types.TYPES.keys() - {"Q4_1", "Q5_1"}):
        kind = ggml_types.TYPES[name]
        blocks = INPUTS // (256 if name.endswith("K") else 32)
        data = torch.zeros(OUTPUTS, blocks * sum(kind.field_bytes), dtype=torch.uint8)
        samples[name] = kind.type, kind.rows(data)
    codes = torch.zeros(OUTPUTS, INPUTS, dtype=torch.uint8)
    by_groups = QuantizedRows(codes, torch.ones(OUTPUTS, INPUTS // 128))
    by_rows = QuantizedRows(codes, torch.ones(OUTPUTS, 1))
    with_zeros = by_groups._replace(zeros=codes[:, ::128])
    samples |= {
        "AWQ": (WeightType(4), with_zeros),
        "GPTQ": (WeightType(4), by_groups),
        "int8 with zero points": (WeightType(8), with_zeros),
        "W8A8": (WeightType(8, quantizes_inputs=True), by_rows),
        "FP8 by rows": (WeightType(8, is_float8=True, quantizes_inputs=True), by_rows),
        "FP8 by blocks": (WeightType(8, is_float8=True, quantizes_inputs=True), by_groups),
    }
    found: dict[str, Weight] = {"16-bit": torch.empty(OUTPUTS, INPUTS)}
    for name, (kind, rows) in samples.items():
        shape = OUTPUTS, INPUTS
        found[name] = QuantizedWeight(kind, shape, lambda part, r=rows: r.map(itemgetter(part)))
    return found


def use_tiles(backend: TritonBackend, which: slice = slice(None)) -> None:
    """Launches the tiles of every product that the back end has built."""
    for shape in backend.launcher.shapes.values():
        product = shape.products[0]
        for tile in product.tiles[which]:
            product.compile(trial_inputs(product, 3), tile)


def add_experts(backend: TritonBackend, weight: Weight) -> None:
    Projections(backend.launcher, 8, [[Projection(weight)] * 128] * 2, "silu")


def use_every_layer() -> None:
    """Each tile, for each layout, in each kind of layer, in bfloat16."""
    for deterministic in (False, True):
        backend = backend_for(torch.bfloat16, deterministic=deterministic)
        for weight in weights().values():
            backend.linear(Projection(weight))
            backend.linear(Projection(weight), "silu", Projection(weight))
            backend.linear(Projection(weight, torch.empty(OUTPUTS)), "gelu_tanh")
            add_experts(backend, weight)
            Projections(backend.launcher, 8, [[Projection(weight)] * 128])
        use_tiles(backend)


def use_all() -> None:
    """Deterministic variants add a sum's segments in turn, and so need the most registers."""
    every = weights()
    deterministic = backend_for(torch.bfloat16, deterministic=True)
    for weight in every.values():
        deterministic.table(weight).lookup(torch.zeros(3, dtype=torch.int32))
    # The commonest weights with a bias and a gate, and as experts.
    default = backend_for(torch.bfloat16)
    for name, activation in {"16-bit": "gelu_tanh", "Q4_0": "silu", "FP8 by rows": "silu"}.items():
        projection = Projection(every[name], torch.empty(OUTPUTS))
        default.linear(projection, activation, projection)
    # Experts take no 8-bit inputs, so for experts the 8-bit layouts are unpacked too.
    for name in ("16-bit", "AWQ", "W8A8", "FP8 by rows", "FP8 by blocks"):
        add_experts(default, every[name])
    # No deterministic list has the widest tile, which comes nearest to spilling with experts.
    widest = backend_for(torch.bfloat16)
    for weight in every.values():
        add_experts(widest, weight)
    use_tiles(widest, slice(-1, None))
    float16 = backend_for(torch.float16, deterministic=True)
    float16.linear(Projection(every["AWQ"]))
    float16.linear(Projection(every["16-bit"], torch.empty(OUTPUTS)), "gelu_tanh")
    float32 = backend_for(torch.float32, deterministic=True)
    for name in ("16-bit", "Q4_K", "Q6_K", "int8 with zero points"):
        float32.linear(Projection(every[name]))
    for backend in (deterministic, default, float16, float32):
        use_tiles(backend)
    product = deterministic.linear(Projection(every["Q3_K"])).product
    product.compile(trial_inputs(product, 3), product.last_resort(1000))
