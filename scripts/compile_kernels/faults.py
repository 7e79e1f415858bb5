"""Reads a compiled kernel for what would make it slow, or stop it from launching."""

import json
import re
import subprocess
import tempfile
from collections.abc import Iterator

import triton
from triton.compiler import CompiledKernel

from octavo_kernels.triton.tiles import DECODE_ROWS, REGISTERS_PER_SM, RESERVED_SHARED_BYTES, Card

NEED_TENSOR_CORES = {"paged_attention", "multiply", "multiply_dequantized", "multiply_8_bit"}
NEED_TENSOR_CORES |= {"multiply_experts", "lora_shrink", "lora_expand"}


def resource_usage(kernel: CompiledKernel) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.check_output(command, text=True)
    return {name: int(value) for name, value in re.findall(r"\b([A-Z]+):(\d+)", report)}


def constants(kernel: CompiledKernel) -> dict[str, object]:
    return {kernel.src.fn.arg_names[path[0]]: value for path, value in kernel.src.constants.items()}


def faults_of(kernel: CompiledKernel, usage: dict[str, int], card: Card) -> Iterator[str]:
    if spilled := usage["STACK"] + usage["LOCAL"]:
        yield f"spills {spilled} bytes of registers"
    if kernel.metadata.shared > card.shared_bytes:
        yield f"needs {kernel.metadata.shared} bytes of shared memory"
    ptx = kernel.asm["ptx"]
    is_float32 = (
        next(iter(kernel.src.signature.values())) == "*fp32"
    )  # which they cannot do exactly
    if kernel.name in NEED_TENSOR_CORES and not is_float32 and not re.search(r"mma\.", ptx):
        yield "uses no tensor cores"
    is_8_bit = re.search(r"mma\.\S*(\.s8\.s8|\.e4m3\.e4m3|kind::i8|kind::f8)", ptx)
    if kernel.name == "multiply_8_bit" and not is_8_bit:
        yield "uses no 8-bit tensor cores"
    if kernel.name == "paged_attention":
        is_exempt = is_float32 and constants(kernel)["HEAD_TILE"] > 128  # tiles.py says why
        if key_buffers(kernel) < 2 and not is_exempt:
            yield "does not double-buffer its keys and values"
        if warps_repeat_scores(kernel):
            yield "has warps that compute the same scores"


def programs_per_sm(kernel: CompiledKernel, usage: dict[str, int], card: Card) -> int:
    """How many fit at once. A thread's registers are allocated in eights."""
    registers = -(-usage["REG"] // 8) * 8 * 32 * kernel.metadata.num_warps
    shared = kernel.metadata.shared + RESERVED_SHARED_BYTES
    return min(REGISTERS_PER_SM // registers, (card.shared_bytes + RESERVED_SHARED_BYTES) // shared)


def key_buffers(kernel: CompiledKernel) -> int:
    """The fewest buffers that a loop has for its keys or its values. 0 if one copies none ahead."""
    code = kernel.asm["ttgir"]
    tile = "{KEY_TILE}x{HEAD_TILE}x".format(**constants(kernel))
    counts = re.findall(rf"ttg\.local_alloc .*: \(\) -> !ttg\.memdesc<(\d+)x{tile}", code)
    is_copied_ahead = re.search(rf"async_copy_global_to_local .*: tensor<{tile}", code)
    num_loops = 1 + (constants(kernel)["ROW_TILE"] > DECODE_ROWS)
    return min(map(int, counts)) if is_copied_ahead and len(counts) >= 2 * num_loops else 0


def warps_repeat_scores(kernel: CompiledKernel) -> bool:
    """Whether the layout of the scores has more warps than the tile has room for."""
    code = kernel.asm["ttgir"]
    shape = [constants(kernel)[name] for name in ("ROW_TILE", "KEY_TILE")]
    result = r"-> tensor<{}x{}xf32, (#\w+)>".format(*shape)
    names = set(re.findall(rf"(?:tt\.dot|ttng\.warp_group_dot|ttng\.tmem_load) .*{result}", code))
    assert names, "found no product for the scores"
    for name in names:
        (text,) = re.findall(rf"^{name} = .*", code, re.MULTILINE)
        layout = {
            key: json.loads(value) for key, value in re.findall(r"(\w+) = (\[[][\d, ]*\])", text)
        }
        if "warp" in layout:  # a linear layout, which gives each bit of a warp's index an offset
            if [0, 0] in layout["warp"]:
                return True
            continue
        of_warp = layout.get("instrShape") or [
            each * threads
            for each, threads in zip(layout["sizePerThread"], layout["threadsPerWarp"], strict=True)
        ]
        spans = zip(layout["warpsPerCTA"], of_warp, shape, strict=False)
        if any(warps > 1 and warps * span > size for warps, span, size in spans):
            return True
    return False
