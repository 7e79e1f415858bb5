"""Compiles every Triton kernel variant for four generations of card, and checks the results.

It needs no GPU. It runs the back end's own layers, with each launch turned into a compilation. So
the variants, and Triton's specialisations of them, are exactly those that a GPU would get.
"""

import argparse
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch

from octavo_kernels.interface.cache import CacheShape, Heads
from octavo_kernels.interface.layers import Projection
from octavo_kernels.triton import product_tiles
from octavo_kernels.triton.attention_tiles import Tile, Tiles
from octavo_kernels.triton.tuning import trial_inputs
from scripts.compile_kernels import faults, products, variants
from scripts.compile_kernels.cards import CARDS, backend_for, compiling_for

_8B = Heads(32, 8, 128)


def check(arch: int, every_layer: bool) -> list[str]:
    """Prints what each kernel needs, and gives the faults found."""
    card = CARDS[arch]
    with compiling_for(arch) as kernels:
        variants.use_all()
        if every_layer:
            products.use_every_layer()
    found = []
    needs = defaultdict(list)
    instructions = []
    for kernel in kernels.values():
        usage = faults.resource_usage(kernel)
        needs[kernel.name].append((usage["REG"], kernel.metadata.shared))
        label = f"sm_{arch} {kernel.name} {list(kernel.src.constants.values())}"
        found += [f"{label} {fault}" for fault in faults.faults_of(kernel, usage, card)]
        instructions.append(faults.instructions_per_4_bits(kernel))
    for name, each in needs.items():
        registers, shared = map(max, zip(*each, strict=True))
        most = f"{registers} registers and {shared} bytes of shared memory"
        print(f"sm_{arch} {name}: {len(each)} variants, with at most {most}")
    counts = sorted(filter(None, instructions))
    print(f"sm_{arch} 4 bits, one row: {counts[0]:.1f} to {counts[-1]:.1f} instructions a weight")
    return found + check_orders(arch) + check_8b_tiles(arch)


def check_orders(arch: int) -> list[str]:
    """A matrix's deterministic tiles must add in one order, unless the sums are of integers."""
    found = []
    for name, weight in products.weights().items():
        with compiling_for(arch) as kernels:
            backend = backend_for(torch.bfloat16, deterministic=True)
            product = backend.linear(Projection(weight)).product
            products.use_tiles(backend)
        orders = set(map(faults.order_of_terms, kernels.values()))
        if len(orders) > 1 and product.matrix.input_dtype != torch.int8:
            found.append(f"sm_{arch} deterministic tiles of {name} order their terms differently")
    return found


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
    """Tiles with known faults must be caught. Otherwise a new Triton has broken the checks."""
    _, (shallow, crowded) = _attention_of_8b(90, Tiles(Tile(16, 64, 4, 2, 3), Tile(64, 64, 8, 1)))
    is_caught = faults.key_buffers(shallow) < 2 and faults.warps_repeat_scores(crowded)
    with compiling_for(90) as kernels:
        product = backend_for(torch.bfloat16).linear(Projection(products.weights()["AWQ"])).product
        # A tile with one stage copies nothing ahead, and its warps unpack the same weights.
        product.compile(trial_inputs(product, 1), product_tiles.Tile(16, 16, 128, 4, 1))
    (kernel,) = kernels.values()
    found = " ".join(faults.faults_of_product(kernel, CARDS[90]))
    is_caught &= "outside its pipeline" in found and "for each 4-bit weight" in found
    is_caught &= not faults.waits_before_memory(kernel.asm["ptx"].replace("griddepcontrol", ""))
    with compiling_for(90) as kernels:
        product.compile(trial_inputs(product, 1), product.tiles[0])
    (kernel,) = kernels.values()
    is_caught &= faults.overwrites_operands(kernel.asm["ptx"].replace("aligned 0;", "aligned 1;"))
    return [] if is_caught else ["the checks of the compiled code miss a known fault"]


def _attention_of_8b(arch: int, tiles: Tiles | None = None) -> tuple[Tiles, list]:
    with compiling_for(arch) as kernels:
        backend = backend_for(torch.bfloat16)
        cache = backend.kv_cache(CacheShape((_8B,)), 8, 16)
        own = cache.kernels[_8B]
        own.tiles = tiles or own.tiles
        variants.attend(cache, backend.dtype)
    return own.tiles, [each for each in kernels.values() if each.name == "paged_attention"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--every-layer", action="store_true", help=products.use_every_layer.__doc__)
    options = parser.parse_args()
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        by_arch = pool.map(partial(check, every_layer=options.every_layer), options.arch)
        found = [fault for each in by_arch for fault in each]
    sys.exit("\n".join(found + check_the_checks()) or None)
