"""More workers: one and two real ones, and simulated ones until the scheduler has no time left."""

from matplotlib.axes import Axes

from benchmarks import engines, scheduler, simulated_workers
from benchmarks.papers import figures
from octavo.bench.loads import Load
from octavo_scheduler.config import DEFAULT_MODEL

COUNTS = (1, 2, 4, 8, 16, 32, 64)
MAX_NUM_SEQS, STEP_SECONDS = 32, 0.02


def real(axes: Axes) -> None:
    load = Load([(32, 64)] * 24)
    with (
        engines.serving(DEFAULT_MODEL, 1, threads=1) as one,
        engines.serving(DEFAULT_MODEL, 2, threads=1) as two,
    ):
        rates = {"24 requests": engines.rates_in_turn(load, one, two)}
    figures.bars(axes, "Measured: workers of one thread", ("workers", (1, 2)), "tokens/s", rates)


def simulated(first: Axes, second: Axes) -> None:
    runs = []
    for count in COUNTS:
        with simulated_workers.fleet(
            count, STEP_SECONDS, 4096, max_num_seqs=MAX_NUM_SEQS
        ) as server:
            runs.append(
                scheduler.throughput(server, Load([(100, 400)] * MAX_NUM_SEQS * count), True)
            )
    rates = {
        "streamed": [run.tokens_a_second for run in runs],
        "what the workers could make": [count * MAX_NUM_SEQS / STEP_SECONDS for count in COUNTS],
    }
    across, title = ("workers", COUNTS), "A real scheduler, simulated workers"
    figures.lines(first, title, across, "tokens/s", rates)
    busy = {
        "the scheduler's share of a core, %": [100 * run.busy for run in runs],
        "tokens in a message": [run.tokens_in_message for run in runs],
    }
    figures.lines(second, title, across, "", busy)
    print("p99 seconds between messages:", *(f"{run.p99_gap:.2f}" for run in runs))


def main() -> None:
    with figures.panels("scaling", 1, 3) as axes:
        real(next(axes))
        simulated(next(axes), next(axes))


if __name__ == "__main__":
    main()
