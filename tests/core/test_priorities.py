import pytest

from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.params import Params
from tests.support.simulation import Simulation


def test_priority_goes_first_until_age_makes_up_for_it():
    simulation = Simulation(priority_aging=10)
    simulation.add_worker(max_num_seqs=1)
    for key, priority, arrival in [
        ("batch", 1, 0),
        ("soon", 0, 9),
        ("late", 0, 11),
        ("top", -1, 12),
    ]:
        simulation.add(key, [1], arrival, max_tokens=2, priority=priority)
    simulation.run_to_end()
    assert simulation.finished == ["top", "soon", "batch", "late"]


def test_the_lowest_priority_is_preempted_though_it_came_first():
    simulation = Simulation()
    simulation.add_worker(num_blocks=6)
    simulation.add("batch", [1] * 4, max_tokens=20, priority=1)
    simulation.step()
    simulation.add("chat", [2] * 4, arrival=1, max_tokens=20)
    simulation.run_to_end()
    assert simulation.finished == ["chat", "batch"]


def test_a_full_queue_sheds_the_newest_of_its_lowest_priority():
    simulation = Simulation(max_queue=2)
    arrivals = [
        ("batch1", 5),
        ("batch2", 5),
        ("batch3", 5),
        ("chat1", 0),
        ("chat2", 0),
        ("chat3", 0),
    ]
    shed = [simulation.add(key, [1], max_tokens=1, priority=p) for key, p in arrivals]
    assert shed == [None, None, "batch3", "batch2", "batch1", "chat3"]


def test_a_preempted_request_is_neither_shed_nor_counted():
    simulation = Simulation(max_queue=1)
    simulation.add_worker()
    simulation.add("batch", [1], max_tokens=9, priority=5)
    simulation.step()
    simulation.remove_worker("w")
    assert [simulation.add(key, [1], max_tokens=1) for key in "ab"] == [None, "b"]


def test_a_request_that_waits_for_a_prefix_keeps_its_slot():
    simulation = Simulation()
    simulation.add_worker(max_num_seqs=3, max_num_batched_tokens=64)
    for key in ("leader", "follower"):
        simulation.add(key, [1] * 9, max_tokens=20)
    for index in range(3):
        simulation.add(f"batch{index}", [index], max_tokens=20, priority=1)
    for _ in range(3):
        simulation.step()
    assert set(simulation.cached_tokens) == {"leader", "follower", "batch0"}


@pytest.mark.parametrize(
    ("ratio", "newcomers", "steps_held"), [(0, 1, 0), (1.5, 2, 5), (1.5, 3, 0)]
)
def test_newcomers_are_held_until_enough_wait_or_too_many_steps_pass(ratio, newcomers, steps_held):
    simulation = Simulation()
    simulation.add_worker(waiting_served_ratio=ratio, max_waiting_steps=5, steps_in_flight=1)
    for key in "ab":
        simulation.add(key, [1], max_tokens=30)
    simulation.step()
    for index in range(newcomers):
        simulation.add(f"new{index}", [index] * 14, max_tokens=9)  # each fills a step
    waiting = []
    while len(simulation.core.queue):
        simulation.step()
        waiting.append(len(simulation.core.queue))
    assert waiting == [newcomers] * steps_held + list(reversed(range(newcomers)))


def test_a_higher_priority_takes_the_room_reserved_for_a_lower_one():
    simulation = Simulation()
    simulation.add_worker(max_num_seqs=2, steps_in_flight=1)
    simulation.add("running", [1], max_tokens=9)
    simulation.plan()
    simulation.add("batch", [2], max_tokens=1, priority=1)
    simulation.plan()
    assert [each.id for each in simulation.core.queue.placed] == ["batch"]
    simulation.add("chat", [3], max_tokens=1)
    simulation.run_to_end()
    assert simulation.finished == ["chat", "batch", "running"]


def test_the_prompts_of_one_call_are_queued_together_or_shed_nobody():
    core = Scheduler(max_queue=3)
    for key, priority in (("chat", 0), ("batch", 2), ("a", 1), ("b", 1), ("c", 1)):
        core.add(key, [1], Params(1, priority=priority), [0])
    assert core.shed(["a", "b", "c"]) == ["a", "b", "c"]
    assert list(core.requests) == ["chat", "batch"]
