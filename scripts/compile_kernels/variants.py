"""Launches every variant of every Triton kernel, at the sizes of real models."""

from itertools import product

import torch

from benchmarks.steps import Steps, random_delta_layer
from octavo_kernels.interface.cache import AttentionLayer, CacheShape, Heads
from octavo_kernels.interface.layers import Expert, Projection, Routing
from octavo_kernels.interface.recurrence import StateShape
from octavo_kernels.interface.sampling import LogitEdits, TokenMasks
from octavo_kernels.lora import Target
from octavo_kernels.reference.backend import ACTIVATIONS
from octavo_kernels.triton.backend import TritonBackend
from octavo_kernels.triton.cache import TritonCache
from octavo_kernels.triton.kernels import spin
from octavo_kernels.triton.linear import reorder
from scripts.compile_kernels import products
from scripts.compile_kernels.cards import backend_for

HEADS = {64: (9, 3), 80: (32, 32), 128: (32, 8)}  # by head size
WIDE = [  # weights, cache, head size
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

_NORMS = {
    "head_norms": torch.empty(2, 512),
    "rotary": torch.empty(2, 512),
    "normalizes_values": True,
}
FAMILIES = [  # the attention of Qwen3.5, gpt-oss, Ministral 3 and Gemma 4
    (Heads(16, 4, 256), {"is_gated": True, "rotary": torch.empty(2, 64)}),
    (Heads(64, 8, 64), {"sinks": torch.empty(64)}),
    (Heads(32, 8, 128), {"growth": 0.1, "growth_period": 16384}),
    (Heads(32, 4, 512), {"projections": "qk", **_NORMS}),
    (Heads(8, 1, 512), {"projections": "q", **_NORMS}),
]
STATES = [StateShape(24, 16, count, 128, 128, 4, 8) for count in (16, 48)]


def use_all() -> None:
    products.use_all()
    for dtype in (torch.bfloat16, torch.float32):
        use_small_kernels(backend_for(dtype))
    use_attention(backend_for(torch.float16), {96: (16, 2)})
    for deterministic in (False, True):
        use_attention(backend_for(torch.bfloat16, deterministic=deterministic), HEADS)
        for dtype, kv_dtype, size in WIDE:
            use_attention(backend_for(dtype, kv_dtype, deterministic=deterministic), {size: (8, 2)})
        for heads, settings in FAMILIES:
            backend = backend_for(torch.bfloat16, deterministic=deterministic)
            attend(backend.kv_cache(CacheShape((heads,)), 8, 16), backend.dtype, **settings)


def use_small_kernels(backend: TritonBackend) -> None:
    x = torch.empty(3, 4096, dtype=backend.dtype)
    for bias, update in product((None, torch.empty(4096)), (None, x)):
        backend.norm(torch.empty(4096), bias, 1e-5)(x, update)
    for activation, is_gated in product(ACTIVATIONS, (False, True)):
        backend.launcher.activate(x, activation, is_gated)
    backend.pointwise("sigmoid")(x[:, :1], x, x)
    backend.pointwise(scale=0.5)(x, addend=x)
    for size in (256, 4096):
        backend.section_norm([torch.empty(size)], 1e-5)(x)
    for state in STATES:
        use_recurrence(backend, state)
    ints = torch.zeros(3, dtype=torch.int32)
    for ids in (None, ints):
        reorder(backend.launcher, x, torch.zeros(4096, dtype=torch.int32), ids)
    for name in ("W8A8", "FP8 by rows"):
        backend.linear(Projection(products.weights()[name])).prepare(x)

    logits = torch.empty(3, 151936)
    floats = torch.empty(3)
    backend.sample(logits, 151669, ints)
    backend.logprobs(logits, 151669, ints, 5)
    counts = torch.zeros(2, 151669, dtype=torch.int32)
    edits = LogitEdits(ints, ints, ints, floats, floats, floats, ints, counts, counts.float())
    backend.edit_logits(logits, edits)
    backend.mask_logits(logits, TokenMasks(ints, ints, torch.zeros(2, 4740, dtype=torch.int32)))
    spin.lost_share[(1,)](floats, 1000, num_warps=1)
    use_routing(backend)
    use_adapters(backend)


def use_recurrence(backend: TritonBackend, state: StateShape) -> None:
    cache = backend.kv_cache(CacheShape((Heads(16, 4, 256),), state=state), 8, 16)
    layer, width = random_delta_layer(state, backend.device)
    cache.recurrence(Steps(1, 3, 16).batch(cache, 3))(
        layer, torch.empty(3, width, dtype=backend.dtype)
    )


def use_routing(backend: TritonBackend) -> None:
    weight = Projection(torch.empty(16, 16))
    for count, top_k in ((8, 2), (128, 8)):
        routing = Routing(top_k, count == 8, torch.empty(count) if count == 8 else None)
        layer = backend.experts(routing, [Expert(weight, weight, weight)] * count, "silu")
        _, weights = layer.route(torch.empty(3, count, dtype=backend.dtype))
        layer.add(torch.empty(3 * top_k, 4096, dtype=backend.dtype), weights)


def use_adapters(backend: TritonBackend) -> None:
    """Kernels find adapters as they run, so none need be loaded."""
    section = Projection(torch.empty(1024, 4096), None, (Target("", range(1024), range(4096)),))
    layers = [backend.fused_linear([section] * count) for count in (1, 2, 3)]
    backend.adapters.reset(8)
    backend.adapters.select(torch.zeros(3, dtype=torch.int32))
    x = torch.empty(3, 4096, dtype=backend.dtype)
    for layer in layers:
        layer.adapters.add_to(x[:, : layer.product.num_outputs], x)


def use_attention(backend: TritonBackend, shapes: dict[int, tuple[int, int]]) -> None:
    ints = torch.zeros(3, dtype=torch.int32)
    for size, (heads, kv_heads) in shapes.items():
        cache = backend.kv_cache(CacheShape((Heads(heads, kv_heads, size),)), 8, 16)
        cache.copy_blocks(ints, ints)
        table = torch.empty(2, size)
        part = torch.empty(2, size * 3 // 4)
        kinds = [(table, table), (None, None), (table, None), (part, None)]
        for rotary, norms in kinds if shapes is HEADS else kinds[:1]:
            attend(cache, backend.dtype, rotary=rotary, head_norms=norms)


def attend(cache: TritonCache, dtype: torch.dtype, **settings: object) -> None:
    """A prompt, whose step has the launch for decodes too."""
    layer = AttentionLayer(0, 0.1, **settings)
    qkv = torch.empty(100, layer.columns(cache.shape.layers[0]).width, dtype=dtype)
    cache.attention(Steps(1, 100, 16).batch(cache, 100))(layer, qkv)
