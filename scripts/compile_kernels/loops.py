"""Reads a compiled product's inner loop, in PTX and in the card's own instructions."""

import os
import re
import subprocess
import tempfile
from collections import Counter
from functools import lru_cache
from pathlib import Path

import triton
from triton.compiler import CompiledKernel

_SASS_BYTES = 16  # of an instruction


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


def in_ptx(kernel: CompiledKernel) -> Counter[str]:
    """The inner loop's opcodes, such as `ld.global.b16`."""
    lines = re.findall(
        r"^(?:(\$\w+):|\s+(?:@\S+\s+)?([a-z][\w.:]+)\s*(\$\w+)?)", kernel.asm["ptx"], re.M
    )
    labels = {label: index for index, (label, _, _) in enumerate(lines) if label}
    return _inner_loop([(opcode, labels.get(target)) for _, opcode, target in lines])


@lru_cache(1)
def in_sass(kernel: CompiledKernel) -> Counter[str]:
    """The inner loop's opcodes, such as `LOP3`. Disassembling takes as long as compiling."""
    lines = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(\w+)(.*?);", cuobjdump(kernel, "-sass"))
    # After the last exit lie the retries of waits, which jump back into the loops.
    end = max(index for index, (opcode, _) in enumerate(lines) if opcode == "EXIT")
    return _inner_loop(
        [
            (opcode, int(rest.rpartition("0x")[2], 16) // _SASS_BYTES if opcode == "BRA" else None)
            for opcode, rest in lines[:end]
        ]
    )


def _inner_loop(code: list[tuple[str, int | None]]) -> Counter[str]:
    """The shortest loop that uses tensor cores. A line has its opcode, and any line it jumps to."""
    loops = [
        Counter(opcode for opcode, _ in code[target : index + 1])
        for index, (_, target) in enumerate(code)
        if target is not None and target < index
    ]
    multiplying = [loop for loop in loops if any("mma" in opcode.lower() for opcode in loop)]
    assert multiplying, "found no loop that multiplies"
    return min(multiplying, key=Counter.total)
