"""Paging against Orca's three reservations, in one tight KV budget. All of it is simulated."""

import random
import statistics

from benchmarks.papers import figures, lengths
from benchmarks.papers.policies import Gate, Reservation
from benchmarks.papers.simulation import KV_SLOTS, simulate
from octavo.bench.driver import poisson_arrivals

POLICIES = [*Reservation.KINDS, "paged"]
LOADS = (0.2, 0.4, 0.6, 0.8, 1.0, 1.2)  # as shares of the rate that paging sustains


def gate(policy: str) -> Gate:
    return Gate() if policy == "paged" else Reservation(policy, KV_SLOTS)


def main() -> None:
    jobs, across = lengths.log_normal(lengths.SHAREGPT, 1000), ("reservation", POLICIES)
    bursts = [simulate(jobs, gate=gate(policy)) for policy in POLICIES]
    with figures.panels("paging", 2, 2) as axes:
        shares = {
            "simulated": [each.percent_holding_tokens for each in bursts],
            "published": [20.4, 26.8, 38.2, 96.3],
        }
        figures.bars(next(axes), "KV memory that holds tokens", across, "%", shares)
        sizes = {"simulated": [each.batch_size for each in bursts]}
        figures.bars(next(axes), "Mean batch, while requests wait", across, "sequences", sizes)
        gains = {"simulated": [each.seconds / bursts[-1].seconds for each in bursts]}
        figures.bars(
            next(axes), "Request rate that paging sustains", across, "times as high", gains
        )

        some, latencies = jobs[:400], {policy: [] for policy in POLICIES}
        alone = statistics.mean(simulate(jobs[:1]).normalized_latencies)
        for load in LOADS:
            due = poisson_arrivals(
                len(some), load * len(jobs) / bursts[-1].seconds, random.Random(0)
            )
            for policy, each in latencies.items():
                outcome = simulate(some, due, gate(policy))
                each.append(statistics.mean(outcome.normalized_latencies) / alone)
        rates = ("rate, over what paging sustains", LOADS)
        title, unit = "Simulated: normalised latency", "times a lone request's"
        figures.lines(last := next(axes), title, rates, unit, latencies)
        last.set_ylim(0, 20)


if __name__ == "__main__":
    main()
