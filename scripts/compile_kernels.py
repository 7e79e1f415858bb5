"""Compiles every Triton kernel variant for sm_80 and sm_90, without a GPU, and checks the results.

It runs the back end's own layers, with each launch turned into a compilation. So the variants,
and Triton's specialisations of them, are exactly those that a GPU would get.
"""

import re
import subprocess
import sys
import tempfile
from array import array
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from multiprocessing import get_context
from operator import itemgetter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from octavo_common.protos.worker_pb2 import Step
from octavo_kernels.interface import (
    AttentionLayer,
    AttentionShape,
    Expert,
    Projection,
    Routing,
    Sampling,
    Weight,
)
from octavo_kernels.lora import Target
from octavo_kernels.quantized import QuantizedRows, QuantizedWeight, WeightType
from octavo_kernels.reference import ACTIVATIONS
from octavo_kernels.triton.backend import TritonBackend
from octavo_worker.execution.batching import batch_arrays, batch_of
from octavo_worker.execution.block_tables import ChunkTables
from octavo_worker.execution.staging import Staging
from octavo_worker.loading.formats import ggml_types

SHARED_BYTES = 99 << 10  # the least of any card from sm_80 on, which is sm_86's
HEADS = {64: (9, 3), 80: (32, 32), 96: (16, 2), 128: (32, 8)}  # by head size
WIDE = [  # weights, cache, head size
    (torch.float32, torch.float32, 64),
    (torch.float32, torch.float32, 128),
    (torch.bfloat16, torch.float32, 128),
    (torch.bfloat16, torch.bfloat16, 256),
    (torch.float16, torch.int8, 64),
    (torch.bfloat16, torch.int8, 128),
]
NEED_TENSOR_CORES = {"paged_attention", "multiply", "multiply_dequantized", "multiply_8_bit"}
NEED_TENSOR_CORES |= {"multiply_experts", "lora_shrink", "lora_expand"}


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
    use_attention(backend, HEADS)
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
    for (size, (heads, kv_heads)), length in product(shapes.items(), (1, 100)):
        cache = backend.kv_cache(AttentionShape(1, heads, kv_heads, size), 8, 16)
        cache._programs_to_fill = 512  # as on a real card, so that decodes split
        cache.copy_blocks(ints, ints)
        lengths = np.int32(length).tobytes()
        tables = ChunkTables(array("i", [0] * 7), array("i", [0]), [], [])
        arrays = batch_arrays(Step(query_lens=lengths, context_lens=lengths), tables, 16)
        batch = batch_of(Staging(backend.device, 4096).upload(arrays._asdict()), length)
        qkv = torch.empty(length, (heads + 2 * kv_heads) * size, dtype=backend.dtype)
        table = torch.empty(2, size)
        part = torch.empty(2, size * 3 // 4)
        for rotary, norms in ((None, None), (table, None), (table, table), (part, None)):
            cache.attention(batch)(AttentionLayer(0, 0.1, rotary, 0, norms), qkv)


def compile_for(arch: int) -> list[str]:
    """Gives the faults found."""
    target = GPUTarget("cuda", arch, 32)
    kernels = {}
    launch = triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )

    def compile_only(function, *arguments, **settings):
        kernel = launch(function, *arguments, **settings | {"warmup": True})
        kernels[kernel.hash] = kernel

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(TritonBackend, "_open_device", return_value="none"),
    ):
        for dtype, deterministic in product((torch.float16, torch.bfloat16), (False, True)):
            use_every_layer(TritonBackend(torch.device("cpu"), dtype, dtype, deterministic))
        use_quantized_layers(TritonBackend(torch.device("cpu"), torch.bfloat16, torch.int8, False))
        for (dtype, kv_dtype, size), deterministic in product(WIDE, (False, True)):
            backend = TritonBackend(torch.device("cpu"), dtype, kv_dtype, deterministic)
            use_attention(backend, {size: (8, 2)})

    faults = []
    by_name = {}
    for kernel in kernels.values():
        usage = resource_usage(kernel)
        shared = kernel.metadata.shared
        by_name.setdefault(kernel.name, []).append((usage["REG"], shared))
        label = f"sm_{arch} {kernel.name} {list(kernel.src.constants.values())}"
        if usage["STACK"] or usage["LOCAL"]:
            faults.append(f"{label} spills {usage['STACK'] + usage['LOCAL']} bytes of registers")
        if shared > SHARED_BYTES:
            faults.append(f"{label} needs {shared} bytes of shared memory")
        # Tensor cores have no exact float32.
        needs_them = (
            kernel.name in NEED_TENSOR_CORES
            and next(iter(kernel.src.signature.values())) != "*fp32"
        )
        if needs_them and not re.search(r"\b(wg)?mma\.", kernel.asm["ptx"]):
            faults.append(f"{label} uses no tensor cores")
        is_8_bit = re.search(r"mma\.\S*\.(s8\.s8|e4m3\.e4m3)", kernel.asm["ptx"])
        if kernel.name == "multiply_8_bit" and not is_8_bit:
            faults.append(f"{label} uses no 8-bit tensor cores")
    for name, variants in by_name.items():
        registers, shared = map(max, zip(*variants, strict=True))
        most = f"{registers} registers and {shared} bytes of shared memory"
        print(f"sm_{arch} {name}: {len(variants)} variants, with at most {most}")
    return faults


def resource_usage(kernel) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.check_output(command, text=True)
    return {name: int(value) for name, value in re.findall(r"\b([A-Z]+):(\d+)", report)}


if __name__ == "__main__":
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        found = [fault for faults in pool.map(compile_for, (80, 90)) for fault in faults]
    sys.exit("\n".join(found) or None)
