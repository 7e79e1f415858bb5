"""Launches every variant of every Triton kernel, at the sizes of real models."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from operator import itemgetter

import torch

from benchmarks.steps import Steps
from octavo_kernels.interface import (
    AttentionLayer,
    AttentionShape,
    Expert,
    LogitEdits,
    Projection,
    Routing,
    Sampling,
    TokenMasks,
    Weight,
)
from octavo_kernels.lora import Target
from octavo_kernels.quantized import QuantizedRows, QuantizedWeight, WeightType
from octavo_kernels.reference import ACTIVATIONS
from octavo_kernels.triton.backend import TritonBackend
from octavo_kernels.triton.cache import TritonCache
from octavo_worker.loading.formats import ggml_types

HEADS = {64: (9, 3), 80: (32, 32), 96: (16, 2), 128: (32, 8)}  # by head size
WIDE = [  # weights, cache, head size
    (torch.float32, torch.float32, 64),
    (torch.float32, torch.float32, 128),
    (torch.float32, torch.float16, 64),
    (torch.bfloat16, torch.float32, 128),
    (torch.bfloat16, torch.bfloat16, 256),
    (torch.bfloat16, torch.int8, 256),
    (torch.bfloat16, torch.float16, 128),
    (torch.float32, torch.float16, 256),
    (torch.float16, torch.int8, 64),
    (torch.bfloat16, torch.int8, 128),
]


def backend(dtype: torch.dtype, kv_dtype: torch.dtype, deterministic: bool) -> TritonBackend:
    return TritonBackend(torch.device("cpu"), dtype, kv_dtype, deterministic)


def use_all() -> None:
    for dtype, deterministic in product((torch.float16, torch.bfloat16), (False, True)):
        use_every_layer(backend(dtype, dtype, deterministic))
        use_attention(backend(dtype, dtype, deterministic), HEADS)
    use_every_layer(backend(torch.float32, torch.float16, deterministic=True))
    for dtype in (torch.bfloat16, torch.float32):
        use_quantized_layers(backend(dtype, torch.int8, deterministic=False))
    for (dtype, kv_dtype, size), deterministic in product(WIDE, (False, True)):
        use_attention(backend(dtype, kv_dtype, deterministic), {size: (8, 2)})


def use_every_layer(backend: TritonBackend) -> None:
    x = torch.empty(3, 4096, dtype=backend.dtype)
    for bias in (None, torch.empty(4096)):
        projection = Projection(torch.empty(4096, 4096), bias)
        for update in (None, x):
            backend.norm(torch.empty(4096), bias, 1e-5)(x, update)
        backend.linear(projection)(x)
    for activation, gate in product(ACTIVATIONS, (None, projection)):
        backend.linear(projection, activation, gate)(x)

    logits = torch.empty(3, 151936)
    ints = torch.zeros(3, dtype=torch.int32)
    floats = torch.empty(3)
    backend.sample(logits, 151669, Sampling(floats, ints, floats, floats, floats))
    backend.logprobs(logits, 151669, ints, 5)
    counts = torch.zeros(2, 151669, dtype=torch.int32)
    edits = LogitEdits(ints, ints, ints, floats, floats, floats, counts, counts.float())
    backend.edit_logits(logits, edits)
    backend.mask_logits(logits, TokenMasks(ints, ints, torch.zeros(2, 4740, dtype=torch.int32)))
    use_experts(backend, torch.empty(512, 512))
    use_adapters(backend)


def quantized_weights(outputs: int, inputs: int) -> Iterator[QuantizedWeight]:
    """Each of ggml's types, and then those of safetensors files in groups of 128."""
    samples = []
    for name, kind in ggml_types.TYPES.items():
        blocks = inputs // (256 if name.endswith("K") else 32)
        data = torch.zeros(outputs, blocks * sum(kind.field_bytes), dtype=torch.uint8)
        samples.append((WeightType(kind.bits), kind.rows(data)))
    codes = torch.zeros(outputs, inputs, dtype=torch.uint8)
    symmetric = QuantizedRows(codes, torch.ones(outputs, inputs // 128))
    samples += [(WeightType(bits), symmetric._replace(zeros=codes[:, ::128])) for bits in (3, 4, 8)]
    samples += [(WeightType(8, is_float8, True), symmetric) for is_float8 in (False, True)]
    for kind, rows in samples:
        yield QuantizedWeight(
            kind, (outputs, inputs), lambda part, rows=rows: rows.map(itemgetter(part))
        )


def use_quantized_layers(backend: TritonBackend) -> None:
    for weight in quantized_weights(64, 4096):
        table = backend.table(weight)
        table.lookup(torch.zeros(3, dtype=torch.int32))
        for rows in (3, 100):
            table(torch.empty(rows, weight.shape[1], dtype=backend.dtype))
    of_safetensors = list(quantized_weights(512, 512))[len(ggml_types.TYPES) :]
    act_order = replace(of_safetensors[1], order=torch.arange(512, dtype=torch.int32))
    for weight in (*of_safetensors, act_order):
        use_experts(backend, weight)


def use_experts(backend: TritonBackend, weight: Weight) -> None:
    """`weight` must be square."""
    for count, top_k in ((8, 2), (128, 8)) if isinstance(weight, torch.Tensor) else [(8, 2)]:
        routing = Routing(torch.empty(count, len(weight)), top_k, normalize=count == 8)
        layer = backend.experts(routing, [Expert(weight, weight, weight)] * count, "silu")
        for rows in (3, 1000):
            layer(torch.empty(rows, len(weight), dtype=backend.dtype))


def use_adapters(backend: TritonBackend) -> None:
    """Kernels find adapters as they run, so none need be loaded."""
    section = Projection(torch.empty(1024, 4096), None, (Target("", range(1024), range(4096)),))
    layers = [backend.fused_linear([section] * count) for count in (1, 2, 3)]
    backend.adapters.reset(8)
    backend.adapters.select(torch.zeros(3, dtype=torch.int32))
    for layer in layers:
        layer(torch.empty(3, 4096, dtype=backend.dtype))


def use_attention(backend: TritonBackend, shapes: dict[int, tuple[int, int]]) -> None:
    ints = torch.zeros(3, dtype=torch.int32)
    for size, (heads, kv_heads) in shapes.items():
        cache = backend.kv_cache(AttentionShape(1, heads, kv_heads, size), 8, 16)
        cache.copy_blocks(ints, ints)
        table = torch.empty(2, size)
        part = torch.empty(2, size * 3 // 4)
        for rotary, norms in ((None, None), (table, None), (table, table), (part, None)):
            attend(cache, backend.dtype, rotary=rotary, head_norms=norms)


def attend(cache: TritonCache, dtype: torch.dtype, **layer: torch.Tensor | None) -> None:
    """A prompt, whose step has the launch for decodes too."""
    shape = cache.shape
    qkv = torch.empty(
        100, (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_size, dtype=dtype
    )
    cache.attention(Steps(1, 100, 16).batch(cache, 100))(AttentionLayer(0, 0.1, **layer), qkv)
