"""The baselines of the papers' experiments. A wrong one would flatter the product."""

from collections import deque

import pytest

from benchmarks.papers import lengths
from benchmarks.papers.policies import Reservation, StaticBatches
from benchmarks.papers.simulation import simulate
from octavo.bench.loads import Job


@pytest.mark.parametrize(
    ("kind", "count"), [("maximum", 2), ("power of two", 4), ("true length", 9)]
)
def test_reservations_fill_their_budget_and_give_it_all_back(kind, count):
    policy = Reservation(kind, 4608)
    for _ in range(2):
        admitted = list(policy.admit(deque(enumerate([Job([1] * 100, 300)] * 20)), 0))
        assert len(admitted) == count
        for index, _ in admitted:
            policy.leave(index)
    assert len(list(policy.admit(deque(enumerate([Job([1] * 1024, 1024)] * 3)), 0))) == 2


def test_a_static_batch_ends_with_its_longest_answer():
    jobs = [Job([1], 1), Job([1], 10)]
    short, long = simulate(jobs, policy=StaticBatches(2)).normalized_latencies
    assert short == pytest.approx(10 * long)


def test_paging_keeps_its_memory_full_of_tokens():
    assert simulate(lengths.log_normal(lengths.SHAREGPT, 200)).percent_holding_tokens > 96
