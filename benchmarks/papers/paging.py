"""Simulates paged KV memory against Orca's three reservation policies, in one tight KV budget."""

import random
import statistics

from benchmarks.papers import figures, lengths
from benchmarks.papers.policies import AdmissionPolicy, Reservation
from benchmarks.papers.simulation import KV_SLOTS, simulate
from octavo.bench.driver import poisson_arrivals

POLICIES = [*Reservation.KINDS, "paged"]
LOADS = (0.2, 0.4, 0.6, 0.8, 1.0, 1.2)  # request rates, as fractions of what paging sustains


def make_policy(policy: str) -> AdmissionPolicy:
    return AdmissionPolicy() if policy == "paged" else Reservation(policy, KV_SLOTS)


def main() -> None:
    jobs = lengths.log_normal(lengths.SHAREGPT, 1000)
    x_axis = ("reservation", POLICIES)
    bursts = [simulate(jobs, policy=make_policy(policy)) for policy in POLICIES]
    with figures.panels("paging", 2, 2) as axes:
        shares = {
            "simulated": [each.percent_holding_tokens for each in bursts],
            "published": [20.4, 26.8, 38.2, 96.3],
        }
        figures.bars(next(axes), "KV memory that holds tokens", x_axis, "%", shares)
        sizes = {"simulated": [each.batch_size for each in bursts]}
        figures.bars(next(axes), "Mean batch, while requests wait", x_axis, "sequences", sizes)
        speedups = {"simulated": [each.seconds / bursts[-1].seconds for each in bursts]}
        figures.bars(
            next(axes), "Request rate that paging sustains", x_axis, "times as high", speedups
        )

        sample = jobs[:400]
        latencies = {policy: [] for policy in POLICIES}
        unloaded_latency = statistics.mean(simulate(jobs[:1]).normalized_latencies)
        for load in LOADS:
            arrivals = poisson_arrivals(
                len(sample), load * len(jobs) / bursts[-1].seconds, random.Random(0)
            )
            for policy, each in latencies.items():
                outcome = simulate(sample, arrivals, make_policy(policy))
                each.append(statistics.mean(outcome.normalized_latencies) / unloaded_latency)
        rates = ("rate, over what paging sustains", LOADS)
        title = "Simulated: normalised latency"
        unit = "times a lone request's"
        last = next(axes)
        figures.lines(last, title, rates, unit, latencies)
        last.set_ylim(0, 20)


if __name__ == "__main__":
    main()
