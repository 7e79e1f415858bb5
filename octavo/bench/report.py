"""Turns the traces of a run into statistics, tables and plots."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Table

from octavo.bench.driver import Trace

_PERCENTILES = (50, 90, 99)
_TITLES = {
    "time_to_first_token": "Time to first token",
    "inter_token_latency": "Inter-token latency",
    "normalized_latency": "Latency for each output token",
    "request_latency": "Request latency",
}


def latencies(traces: Sequence[Trace]) -> dict[str, list[float]]:
    """Returns each kind of latency that was measured, in seconds, for successful requests."""
    done = [trace for trace in traces if not trace.error]
    kinds = {
        "time_to_first_token": [t.message_times[0] - t.sent for t in done if t.message_times],
        "inter_token_latency": [b - a for t in done for a, b in pairwise(t.message_times)],
        "normalized_latency": [(t.ended - t.sent) / max(1, t.output_tokens) for t in done],
        "request_latency": [t.ended - t.sent for t in done],
    }
    return {name: values for name, values in kinds.items() if values}


def summarise(traces: Sequence[Trace]) -> dict[str, Any]:
    """Returns a run's totals, rates and latency percentiles, as `--json` prints them."""
    done = [trace for trace in traces if not trace.error]
    seconds = max(trace.ended for trace in traces) - min(trace.sent for trace in traces)
    messages = sum(len(trace.message_times) for trace in done)
    counts = {
        "requests": len(done),
        "prompt_tokens": sum(trace.prompt_tokens for trace in done),
        "output_tokens": sum(trace.output_tokens for trace in done),
    }
    return {
        "seconds": seconds,
        **counts,
        **{f"{name}_per_second": count / seconds for name, count in counts.items()},
        "tokens_per_message": counts["output_tokens"] / messages if messages else None,
        "cut_short": sum(trace.output_tokens < trace.max_tokens for trace in done),
        "failed": len(traces) - len(done),
        "errors": dict(Counter(trace.error for trace in traces if trace.error).most_common(10)),
        "latency_seconds": {
            name: {"mean": float(np.mean(values))}
            | {f"p{p}": float(np.percentile(values, p)) for p in _PERCENTILES}
            for name, values in latencies(traces).items()
        },
    }


def tables(summary: dict[str, Any]) -> list[Table]:
    """Returns the throughput table and the latency table."""
    totals = _table(f"In {summary['seconds']:.2f} s", "Total", "Each second")
    for name in ("requests", "prompt_tokens", "output_tokens"):
        label = name.replace("_", " ").capitalize()
        totals.add_row(label, f"{summary[name]:,}", f"{summary[f'{name}_per_second']:,.2f}")
    latency = _table("Milliseconds", "mean", *(f"p{p}" for p in _PERCENTILES))
    for name, figures in summary["latency_seconds"].items():
        latency.add_row(_TITLES[name], *(f"{1000 * each:,.1f}" for each in figures.values()))
    if (per_message := summary["tokens_per_message"] or 0) > 1.05:
        latency.caption = (
            f"Inter-token latency is between messages, of {per_message:.1f} tokens each."
        )
    return [totals, latency]


def plot(traces: Sequence[Trace], title: str, file: Path) -> None:
    """Saves a CDF of each kind of latency to `file`."""
    from matplotlib.figure import Figure  # an optional dependency

    kinds = latencies(traces)
    figure = Figure(figsize=(3.6 * len(kinds), 3.4), layout="constrained")
    for index, (name, values) in enumerate(kinds.items(), 1):
        axes = figure.add_subplot(1, len(kinds), index)
        axes.ecdf(np.multiply(values, 1000))
        axes.set(xlabel=f"{_TITLES[name]}, ms", ylabel="Share at or below")
        axes.grid(alpha=0.3)
    figure.suptitle(title)
    figure.savefig(file)


def _table(first: str, *figures: str) -> Table:
    """Returns an empty table with a label column, then right-aligned columns for numbers."""
    table = Table(first, box=None)
    for name in figures:
        table.add_column(name, justify="right")
    return table
