"""Throughput against the number of workers: one and two real ones, and up to 64 simulated."""

from matplotlib.axes import Axes

from benchmarks import engines, fleet
from benchmarks.papers import figures
from octavo.bench.loads import Load
from octavo_scheduler.config import DEFAULT_MODEL

COUNTS = (1, 2, 4, 8, 16, 32, 64)


def real(axes: Axes) -> None:
    load = Load([(32, 64)] * 24)
    with (
        engines.serving(DEFAULT_MODEL, 1, threads=1) as one,
        engines.serving(DEFAULT_MODEL, 2, threads=1) as two,
    ):
        rates = {"24 requests": engines.rates_in_turn(load, one, two)}
    figures.bars(axes, "Measured: workers of one thread", ("workers", (1, 2)), "tokens/s", rates)


def simulated(first: Axes, second: Axes) -> None:
    rows = [fleet.measure(count) for count in COUNTS]
    across = ("workers", COUNTS)
    rates = {
        "streamed": [row["tokens_per_second"] for row in rows],
        "what the workers could make": [
            count * fleet.MAX_NUM_SEQS / (fleet.STEP_MS / 1000) for count in COUNTS
        ],
    }
    figures.lines(first, "A real scheduler, simulated workers", across, "tokens/s", rates)
    cores = {
        name: [row[f"{key}_cores"] for row in rows]
        for name, key in (
            ("scheduler", "scheduler"),
            ("front end", "frontend"),
            ("callers", "caller"),
        )
    }
    figures.lines(second, "Where the CPU time goes", across, "cores", cores)


def main() -> None:
    with figures.panels("scaling", 1, 3) as axes:
        real(next(axes))
        simulated(next(axes), next(axes))


if __name__ == "__main__":
    main()
