"""Compiles the C++ kernels for x86-64 and for Arm, and checks their hot loops for spills.

A spill is a vector that does not fit in the registers and is stored on the stack. A few in an inner
loop can halve its speed. This reads the machine code, so it runs on any x86-64 processor.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "kernels/octavo_kernels/cpu/src"
X86_SETS = {"portable", "avx2", "avx512", "avx512_bf16", "amx"}
X86_SETS |= {
    f"{name}_quantized" for name in ("portable", "avx2", "avx_vnni", "avx512", "avx512_vnni")
}
ARM_TABLES = {  # as in CMakeLists.txt
    "portable": ["kernels.cpp"],
    "portable_quantized": ["quantized_kernels.cpp"],
    "arm_dotprod_quantized": ["quantized_kernels.cpp", "-march=armv8.2-a+dotprod"],
}
# Every build must have each of these functions, so that renaming or inlining cannot hide one.
PRODUCTS = ["multiply_in_vectors", "score_vectors", "add_value_vectors"]
SOFTMAX = "softmax_rows"
QUANTIZED = "multiply_units"
UNROLLED = "StoredWeights"  # these loops choose prefetches by step, which is slow at run time


class Architecture(NamedTuple):
    """How to read one architecture's disassembly."""

    tool_prefix: str
    branch: str
    multiply: str
    store: str  # of a vector
    stack: str


X86 = Architecture(
    "x86_64-linux-gnu-",
    branch=r"j\w+ +([0-9a-f]+) ",
    multiply=r"vfmadd\d+ps|mulps|dpbf16ps",
    store=r"v?mov\w+ +%[xyz]mm\d+,.*\(",
    stack=r"\(%rsp\b|-0x\w+\(%rbp\b",
)
ARM = Architecture(
    "aarch64-linux-gnu-",
    branch=r"(?:b|b\.\w+|[ct]bn?z)\s.*?([0-9a-f]+) <",
    multiply=r"fmla\s+v",
    store=r"st\w+\s+(q|\{v)",
    stack=r"\[(sp|x29)\b",
)


def functions(architecture: Architecture, file: Path) -> Iterator[tuple[str, dict[int, str]]]:
    """Each function's name, and its instructions by address."""
    objdump = [f"{architecture.tool_prefix}objdump", "-dC", "--no-show-raw-insn", file]
    listing = subprocess.check_output(objdump, text=True)
    for name, body in re.findall(r"^[0-9a-f]+ <(.*)>:\n((?:.+\n)+)", listing, re.MULTILINE):
        lines = re.findall(r"^ *([0-9a-f]+):\t(.*)", body, re.MULTILINE)
        yield name, {int(address, 16): text for address, text in lines}


def inner_loops(architecture: Architecture, code: dict[int, str]) -> list[list[str]]:
    """The instructions of each loop that multiplies vectors, and holds no other such loop."""
    loops = {}
    for end, text in code.items():
        branch = re.match(architecture.branch, text)
        if branch and (start := int(branch[1], 16)) in code and start <= end:
            body = [each for address, each in code.items() if start <= address <= end]
            # A body that returns is a jump to the exit.
            is_loop = not any(each.startswith("ret") for each in body)
            if is_loop and any(re.search(architecture.multiply, each) for each in body):
                loops[start, end] = body
    return [
        body
        for (start, end), body in loops.items()
        if not any(start <= a and b <= end and (a, b) != (start, end) for a, b in loops)
    ]


def spills(architecture: Architecture, loop: list[str], has_results: bool = False) -> int:
    """A product's loop keeps its sums in registers, so any store of a vector there is a spill."""
    stores = [text for text in loop if re.match(architecture.store, text)]
    return sum(not has_results or bool(re.search(architecture.stack, text)) for text in stores)


def check(name: str, architecture: Architecture, file: Path) -> list[str]:
    """Returns a line for each problem in one object file."""
    unquantized = [*PRODUCTS, SOFTMAX, *["multiply_with_amx"] * (name == "amx")]
    counts = dict.fromkeys([QUANTIZED] if name.endswith("quantized") else unquantized, 0)
    problems = []
    for function, code in functions(architecture, file):
        if hot := next((each for each in counts if f"::{each}<" in function), None):
            for loop in inner_loops(architecture, code):
                counts[hot] += 1
                short = re.sub(r"octavo::|\(anonymous namespace\)::", "", function)[:120]
                if count := spills(architecture, loop, has_results=hot in (SOFTMAX, QUANTIZED)):
                    problems.append(f"{name}: {count} spills in a loop of {short}")
                is_straight = not any(re.match(architecture.branch, text) for text in loop[:-1])
                if UNROLLED in function and not is_straight:
                    problems.append(f"{name}: a loop of {short} is not wholly unrolled")
    print(f"{name}: {sum(counts.values())} inner loops, {len(problems)} with problems")
    return problems + [f"{name}: no loop of {hot}" for hot, count in counts.items() if not count]


def build_for_arm(command: str, folder: Path) -> dict[str, Path]:
    """Compiles each table with the flags of the portable `command`, and checks that all links."""
    flags = [flag for flag in shlex.split(command) if re.match("-[OWfs]", flag)]
    compiler = [f"{ARM.tool_prefix}g++", *flags, "-Werror"]
    objects = {name: folder / f"{name}.o" for name in ARM_TABLES}
    for name, arguments in ARM_TABLES.items():
        table = [f"-DOCTAVO_TABLE={name}_kernels", "-c", *arguments, "-o", objects[name]]
        subprocess.run([*compiler, *table], cwd=SOURCE, check=True)
    others = [p for p in SOURCE.glob("*.cpp") if not p.stem.endswith(("bindings", "kernels"))]
    link = ["-shared", "-Wl,--no-undefined", "-pthread", "-o", folder / "kernels.so"]
    defined = [f"-DOCTAVO_HAS_{name}" for name in ARM_TABLES]
    subprocess.run([*compiler, *defined, *others, *objects.values(), *link], check=True)
    return objects


def main() -> None:
    builds = {}  # by instruction set: how `make setup` compiled it
    for file in ROOT.glob(
        f"build/cp{sys.version_info[0]}{sys.version_info[1]}-*/compile_commands.json"
    ):
        for build in json.loads(file.read_text()):
            if table := re.search(r"OCTAVO_TABLE=(\w+)_kernels", build["command"]):
                builds[table[1]] = build
    if missing := X86_SETS - builds.keys():
        sys.exit(f"{', '.join(sorted(missing))} not built: this needs x86-64, and GCC 11 or later")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        arm = pool.submit(build_for_arm, builds["portable"]["command"], Path(folder))
        problems = []
        for name, build in builds.items():
            problems += check(name, X86, Path(build["directory"], build["output"]))
        for name, file in arm.result().items():
            problems += check(f"Arm {name}", ARM, file)
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
