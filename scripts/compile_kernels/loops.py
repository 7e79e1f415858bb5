"""Reads a compiled product's inner loop, in the card's own instructions."""

import os
import re
import subprocess
import tempfile
from collections import Counter
from functools import lru_cache
from pathlib import Path

import triton
from triton.compiler import CompiledKernel


def cuobjdump(kernel: CompiledKernel, *options: str) -> str:
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.run(
            [tools.cuobjdump.path, *options, file.name],
            env=os.environ | {"NVDISASM_PATH": str(Path(tools.nvdisasm.path).parent)},
            capture_output=True,
            text=True,
            check=True,
        ).stdout


@lru_cache(1)
def inner_loop(kernel: CompiledKernel) -> Counter[str]:
    """The opcodes of the shortest loop that uses tensor cores. It is empty if there is none."""
    listing = cuobjdump(kernel, "-sass")
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)(.*?);", listing)
    code = [(int(address, 16), opcode, rest) for address, opcode, rest in lines]
    # After the last exit lie the retries of waits, which jump back into the loops.
    code = code[: max(index for index, line in enumerate(code) if line[1] == "EXIT")]
    loops = []
    for end, opcode, rest in code:
        if opcode == "BRA" and (start := int(re.findall(r"0x([0-9a-f]+)", rest)[-1], 16)) < end:
            body = Counter(each for address, each, _ in code if start <= address <= end)
            if any(each.endswith("MMA") for each in body):
                loops.append(body)
    return min(loops, key=Counter.total, default=Counter())
