"""Reads a compiled kernel for what would make it slow, or stop it from launching."""

import json
import re
from collections.abc import Iterator

from triton.compiler import CompiledKernel

from octavo_common.integers import cdiv
from octavo_kernels.triton.attention_tiles import DECODE_ROWS
from octavo_kernels.triton.card import REGISTERS_PER_SM, RESERVED_SHARED_BYTES, Card
from scripts.compile_kernels import loops

NEED_TENSOR_CORES = {"paged_attention", "multiply", "lora_shrink", "lora_expand"}
MAX_INSTRUCTIONS = 4  # for each 4-bit weight, in a tile for one row


def resource_usage(kernel: CompiledKernel) -> dict[str, int]:
    report = loops.cuobjdump(kernel, "-res-usage")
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
    )  # tensor cores cannot multiply float32 exactly
    if kernel.name in NEED_TENSOR_CORES and not is_float32 and not re.search(r"mma\.", ptx):
        yield "uses no tensor cores"
    if usage["REG"] * 32 * kernel.metadata.num_warps > REGISTERS_PER_SM:
        yield "needs more registers than an SM has"
    if getattr(kernel.metadata, "launch_pdl", False) and not waits_before_memory(ptx):
        yield "is launched early, and uses memory before it waits for the previous kernel"
    if kernel.name == "multiply" and not is_float32:
        yield from faults_of_product(kernel, card)
    if kernel.name == "paged_attention":
        is_exempt = is_float32 and constants(kernel)["HEAD_TILE"] > 128  # see `choose`
        if key_buffers(kernel) < 2 and not is_exempt:
            yield "does not double-buffer its keys and values"
        if warps_repeat_scores(kernel) and constants(kernel)["HEAD_TILE"] <= 256:
            yield "has warps that compute the same scores"


def waits_before_memory(ptx: str) -> bool:
    """Whether the kernel waits before any access to memory. A prefetch does not count as one."""
    first = re.search(
        r"griddepcontrol\.wait|(?<!prefetch)\.global\b|\bret;",
        ptx.partition(".entry")[2].partition("{")[2],
    )
    return bool(first) and first[0] == "griddepcontrol.wait"


def faults_of_product(kernel: CompiledKernel, card: Card) -> Iterator[str]:
    tile = constants(kernel)["TILE"]
    opcodes = " ".join(loops.in_ptx(kernel))
    if "cp.async" not in opcodes or "ld.global" in opcodes:
        yield "has a load outside its pipeline"
    if overwrites_operands(kernel.asm["ptx"]):
        yield "starts a turn while the tensor cores may still read the last turn's registers"
    # ptxas may add a fence and a wait for each instruction, in place of one for each iteration.
    if "wgmma" in opcodes and loops.in_sass(kernel)["WARPGROUP"] > 5:
        yield "waits for each of its tensor core instructions"
    x_type = kernel.src.signature["x"]
    is_widened = (
        x_type == "*fp8e4nv" and card.multiplies_from_shared_memory and not tile.fills_warp_group
    )
    is_8_bit = re.search(r"mma\.\S*(\.s8\.s8|\.e4m3\.e4m3|kind::i8|kind::f8)", opcodes)
    if x_type in ("*i8", "*fp8e4nv") and not is_widened and not is_8_bit:
        yield "uses no 8-bit tensor cores"
    if (count := instructions_per_4_bits(kernel)) and count > MAX_INSTRUCTIONS:
        yield f"takes {count:.1f} instructions for each 4-bit weight"


def overwrites_operands(ptx: str) -> bool:
    """Whether a loop can start its next iteration while a product still reads its registers."""
    from_registers = r"wgmma\.mma_async[^;]*\}, \{"
    return bool(re.search(rf"{from_registers}(?:(?!wgmma\.wait_group\S* 0;).)*?\bbra\b", ptx, re.S))


def instructions_per_4_bits(kernel: CompiledKernel) -> float | None:
    """Instructions per weight, over all threads. None except for one row times 4-bit weights."""
    known = constants(kernel)
    if kernel.name != "multiply" or known["LAYOUT"][:2] != (4, 0) or known["TILE"].rows > 16:
        return None
    if kernel.src.signature["x"] == "*fp32":  # float32 uses no tensor cores
        return None
    tile = known["TILE"]
    return loops.in_sass(kernel).total() * 32 * tile.num_warps / (tile.columns * tile.depth)


def order_of_terms(kernel: CompiledKernel) -> int:
    """How many neighbouring inputs a thread holds, which decides an instruction's terms.

    Operands in shared memory are in the order of 16-bit pairs.
    """
    return max(map(int, re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])), default=2)


def programs_per_sm(kernel: CompiledKernel, usage: dict[str, int], card: Card) -> int:
    """How many fit at once. A thread's registers are allocated in eights."""
    registers = cdiv(usage["REG"], 8) * 8 * 32 * kernel.metadata.num_warps
    shared = kernel.metadata.shared + RESERVED_SHARED_BYTES
    return min(REGISTERS_PER_SM // registers, (card.shared_bytes + RESERVED_SHARED_BYTES) // shared)


def key_buffers(kernel: CompiledKernel) -> int:
    """The fewest buffers that a loop has for its keys or its values.

    0 if a loop copies none ahead.
    """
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
