"""Times the settings whose best value depends on the card, and prints each beside its default.

To adopt a tile, change `choose` in the triton back end's attention_tiles.py.
"""

from collections.abc import Callable, Mapping
from functools import partial
from statistics import geometric_mean
from typing import TypeVar

import torch
from triton.errors import TritonError
from triton.runtime.errors import OutOfResources

from benchmarks.gpu import bench as loads
from benchmarks.gpu.attention import our_attention
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.steps import FILTERS, sampler_seconds
from octavo_kernels.triton.attention_tiles import DECODE_ROWS, Tile

Setting = TypeVar("Setting")

DECODE_TILES = [
    Tile(DECODE_ROWS, keys, warps, programs, stages)
    for keys, warps, programs in [(32, 2, 6), (32, 4, 4), (64, 4, 2), (64, 4, 3), (128, 8, 1)]
    for stages in (3, 5, 7)
]
PREFILL_TILES = [
    Tile(rows, keys, rows // 16, 128 // rows, stages)
    for rows in (64, 128)
    for keys in (32, 64, 128)
    for stages in (3, 5)
]
TILES = {
    "decode": (DECODE_TILES, [loads.DECODE, loads.UNEVEN_DECODE, loads.ONE_DECODE]),
    "prefill": (PREFILL_TILES, [loads.PROMPT, loads.LATE_CHUNK, loads.SHORT_PROMPTS]),
}


def compare(
    name: str,
    default: Setting,
    others: list[Setting],
    time: Callable[[Setting], Mapping[str, float]],
) -> None:
    """The best setting is the one with the lowest geometric mean time over the loads."""
    print(f"{name}, in microseconds:")
    means = {}
    for setting in dict.fromkeys([default, *others]):
        try:
            seconds = time(setting)
        except OutOfResources as error:
            print(f"  {setting}: needs too much {error.name}")
            continue
        except (AssertionError, RuntimeError, TritonError) as error:
            if setting == default:
                raise
            print(f"  {setting}: FAILED, {' '.join(str(error).split())[:200]}")
            continue
        means[setting] = geometric_mean(seconds.values())
        times = "; ".join(f"{load}: {each * 1e6:.1f}" for load, each in seconds.items())
        print(f"  {setting}: {times}")
    best = min(means, key=means.__getitem__)
    gain = means[default] / means[best]
    print(
        f"Best {name}: {best}, "
        + (
            "the default"
            if best == default
            else f"{gain:.2f} times as fast as the default, {default}"
        )
    )


def report(bench: Bench) -> None:
    shape = bench.shapes[0]
    (kernels,) = bench.backend.kv_cache(shape.attention(1), 1, 1).kernels.values()
    defaults = kernels.tiles
    expected: dict[str, torch.Tensor] = {}

    def time_tile(kind: str, tile: Tile) -> dict[str, float]:
        seconds = {}
        for load in map(bench.sized, TILES[kind][1]):
            tiles = defaults._replace(**{kind: tile})
            seconds[load.name], output = our_attention(bench, shape, load, tiles)
            tolerance = 8 * torch.finfo(output.dtype).eps
            first = expected.setdefault(load.name, output)
            torch.testing.assert_close(output, first, atol=tolerance, rtol=0)
        return seconds

    def time_pivots(count: int) -> dict[str, float]:
        bench.backend.num_pivots = count
        return {name: sampler_seconds(bench, *FILTERS[name]) for name in ("top-p", "both")}

    for kind, (tiles, _) in TILES.items():
        if default := getattr(defaults, kind):
            others = tiles[:: len(tiles) - 1] if bench.is_toy else tiles
            compare(f"{kind} tile", default, others, partial(time_tile, kind))
    compare("number of pivots", bench.backend.num_pivots, [2, 4, 8, 16], time_pivots)
