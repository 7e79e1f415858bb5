"""The size of a block, and swapping against recomputing."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from benchmarks import engines, hardware, kernels
from benchmarks.papers import figures, lengths
from benchmarks.papers.simulation import simulate
from benchmarks.steps import Steps
from octavo.bench.loads import Load
from octavo_common.protos.worker_pb2 import Step
from octavo_scheduler.config import DEFAULT_MODEL

SIZES = (1, 4, 8, 16, 32, 64, 128, 256)
ACROSS = ("tokens in a block", SIZES)
PREEMPTED = 256  # tokens


def waste(axes: Axes) -> None:
    shares = {}
    for name, means in ("Alpaca", lengths.ALPACA), ("ShareGPT", lengths.SHAREGPT):
        jobs = lengths.log_normal(means, 600)
        shares[name] = [simulate(jobs, block_size=size).percent_holding_tokens for size in SIZES]
    figures.lines(axes, "Simulated: KV memory that holds tokens", ACROSS, "%", shares)


def kernel_seconds(size: int) -> list[float]:
    """For decode attention, to swap a sequence out and in, and to compute it again."""
    rank = kernels.load_rank(DEFAULT_MODEL, size)
    blocks = np.arange(PREEMPTED // size, dtype="i4")
    moves = np.repeat(blocks, 2).tobytes()
    steps = Step(swaps_out=moves, swaps_in=moves), Steps(1, PREEMPTED, size).prefill(1)
    batch = Steps(32, 1024, size).batch(rank.runner.cache)
    attend = partial(kernels.attend_in_every_layer, rank.runner, batch)
    return kernels.medians(attend, *(partial(rank.start, step) for step in steps), repeats=5)


def under_pressure(axes: Axes) -> None:
    load = Load([(64, 192)] * 12)
    modes = ("recompute", "swap")
    options = {"num_blocks": 96, "enable_prefix_caching": False}  # half of what they come to need
    with (
        engines.serving(DEFAULT_MODEL, preemption_mode=modes[0], **options) as recomputing,
        engines.serving(DEFAULT_MODEL, preemption_mode=modes[1], **options) as swapping,
    ):
        rates = {"12 requests": engines.rates_in_turn(load, recomputing, swapping)}
    figures.bars(axes, "Measured: half the blocks needed", ("preemption", modes), "tokens/s", rates)


def main() -> None:
    with figures.panels("blocks", 2, 2) as axes:
        waste(next(axes))
        attending, swapping, recomputing = np.array([kernel_seconds(size) for size in SIZES]).T
        gigabytes = kernels.SLOTS * hardware.ModelSize.of(DEFAULT_MODEL).kv_bytes / 1e9
        speeds = {"32 x 1,024 tokens": gigabytes / attending}
        figures.lines(next(axes), "Measured: decode attention", ACROSS, "GB/s", speeds)
        costs = {"swap out and in": 1000 * swapping, "recompute": 1000 * recomputing}
        figures.lines(
            next(axes), f"Measured: a preemption at {PREEMPTED} tokens", ACROSS, "ms", costs
        )
        under_pressure(next(axes))


if __name__ == "__main__":
    main()
