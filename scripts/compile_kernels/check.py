"""Compiles every Triton kernel variant for four generations of card, and checks the results.

It needs no GPU. It runs the back end's own layers, with each launch turned into a compilation. So
the variants, and Triton's specialisations of them, are exactly those that a GPU would get.
"""

import argparse
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from octavo_kernels.interface import AttentionShape
from octavo_kernels.triton.tiles import Tile, Tiles
from scripts.compile_kernels import faults, variants
from scripts.compile_kernels.cards import CARDS, compiling_for


def check(arch: int) -> list[str]:
    """Prints what each kernel needs, and gives the faults found."""
    card = CARDS[arch]
    with compiling_for(arch) as kernels:
        variants.use_all()
    found = []
    needs = defaultdict(list)
    for kernel in kernels.values():
        usage = faults.resource_usage(kernel)
        needs[kernel.name].append((usage["REG"], kernel.metadata.shared))
        label = f"sm_{arch} {kernel.name} {list(kernel.src.constants.values())}"
        found += [f"{label} {fault}" for fault in faults.faults_of(kernel, usage, card)]
    for name, each in needs.items():
        registers, shared = map(max, zip(*each, strict=True))
        most = f"{registers} registers and {shared} bytes of shared memory"
        print(f"sm_{arch} {name}: {len(each)} variants, with at most {most}")
    return found + check_8b_tiles(arch)


def check_8b_tiles(arch: int) -> list[str]:
    """Describes attention for Llama 3 8B, whose occupancy must be what its work lists assume."""
    found = []
    tiles, kernels = _attention_of_8b(arch)
    for kind, tile, kernel in zip(Tiles._fields, tiles, kernels, strict=True):
        usage = faults.resource_usage(kernel)
        fitting = faults.programs_per_sm(kernel, usage, CARDS[arch])
        print(
            f"sm_{arch} 8B {kind}: {tile.rows} rows x {tile.keys} keys on {tile.num_warps} warps, "
            f"{usage['REG']} registers, {faults.key_buffers(kernel)} buffers of keys and values, "
            f"{fitting} at once on an SM",
            flush=True,
        )
        if fitting < tile.programs_per_sm:
            found.append(f"sm_{arch} {tile} has room for only {fitting} programs on an SM")
    return found


def check_the_checks() -> list[str]:
    """Tiles with known faults must be caught, or a new Triton could blind the checks."""
    _, (shallow, crowded) = _attention_of_8b(90, Tiles(Tile(16, 64, 4, 2, 3), Tile(64, 64, 8, 1)))
    is_caught = faults.key_buffers(shallow) < 2 and faults.warps_repeat_scores(crowded)
    return [] if is_caught else ["the checks of attention's compiled code miss a known fault"]


def _attention_of_8b(arch: int, tiles: Tiles | None = None) -> tuple[Tiles, list]:
    with compiling_for(arch) as kernels:
        backend = variants.backend(torch.bfloat16, torch.bfloat16, deterministic=False)
        cache = backend.kv_cache(AttentionShape(1, 32, 8, 128), 8, 16)
        cache.tiles = tiles or cache.tiles
        variants.attend(cache, backend.dtype)
    return cache.tiles, [each for each in kernels.values() if each.name == "paged_attention"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, nargs="+", choices=CARDS, default=list(CARDS))
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        found = [fault for each in pool.map(check, parser.parse_args().arch) for fault in each]
    sys.exit("\n".join(found + check_the_checks()) or None)
