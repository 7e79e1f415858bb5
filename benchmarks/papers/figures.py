"""Prints each experiment's results, and plots them in docs/plots."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Series = Mapping[str, Sequence[float]]

FOLDER = Path(__file__).parents[2] / "docs/plots"


@contextmanager
def panels(name: str, rows: int, columns: int) -> Iterator[Iterator[Axes]]:
    """Yields the axes of a grid of plots, and saves the figure as `name`.png on exit."""
    figure = Figure(figsize=(4.6 * columns, 3.4 * rows), layout="constrained")
    yield iter(figure.subplots(rows, columns, squeeze=False).flat)
    FOLDER.mkdir(exist_ok=True)
    figure.savefig(FOLDER / f"{name}.png", dpi=90)
    print(f"Drawn in {FOLDER / name}.png")


def lines(
    axes: Axes, title: str, x: tuple[str, Sequence[object]], unit: str, series: Series
) -> None:
    """Prints the series, and draws a line for each. `x` is the axis's label and its values."""
    _print(title, x, unit, series)
    for name, values in series.items():
        axes.plot(list(map(str, x[1])), values, "o--" if "published" in name else "o-", label=name)
    axes.set_ylim(bottom=0)
    finish(axes, title, x[0], unit)


def bars(
    axes: Axes, title: str, x: tuple[str, Sequence[object]], unit: str, series: Series
) -> None:
    """Prints the series, and draws them as grouped bars. `x` is the axis's label and its values."""
    _print(title, x, unit, series)
    width = 0.8 / len(series)
    for index, (name, values) in enumerate(series.items()):
        positions = [place - 0.4 + (index + 0.5) * width for place in range(len(values))]
        axes.bar_label(axes.bar(positions, values, width, label=name), fmt="{:.3g}", fontsize=8)
    axes.set_xticks(range(len(x[1])), map(str, x[1]), fontsize=8)
    axes.margins(y=0.3)
    finish(axes, title, x[0], unit)


def finish(axes: Axes, title: str, xlabel: str, ylabel: str) -> None:
    """Adds the title, axis labels, grid and legend."""
    axes.set_title(title, fontsize=10)
    axes.set(xlabel=xlabel, ylabel=ylabel, axisbelow=True)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)


def _print(title: str, x: tuple[str, Sequence[object]], unit: str, series: Series) -> None:
    print(f"{title}: {unit}\n  {x[0]:34}" + "".join(f"{each!s:>14}" for each in x[1]))
    for name, values in series.items():
        print(f"  {name:34}" + "".join(f"{value:14.5g}" for value in values), flush=True)
