import pytest

from octavo_common import wire
from tests.support.simulation import Simulation

PREFIX = [1] * 100


@pytest.fixture
def simulation():
    return Simulation()


def places(simulation):
    return {name: [each.id for each in p.running] for name, p in simulation.core.workers.items()}


def test_a_burst_is_spread_over_the_workers(simulation):
    for name in "abc":
        simulation.add_worker(name, max_num_batched_tokens=100)
    for index in range(6):
        simulation.add(f"r{index}", [index] * 5, max_tokens=9)
    simulation.plan()
    assert [len(keys) for keys in places(simulation).values()] == [2, 2, 2]


def test_a_cached_prefix_draws_requests_until_load_outweighs_it(simulation):
    simulation.add_worker("warm", max_num_batched_tokens=200)
    simulation.add("first", [*PREFIX, 9], max_tokens=1)
    simulation.run_to_end()
    simulation.add_worker("cold", max_num_batched_tokens=200)
    for index in range(5):
        simulation.add(f"r{index}", [*PREFIX, index], max_tokens=9)
    simulation.plan()
    assert places(simulation) == {"warm": ["r0", "r1", "r2", "r3"], "cold": ["r4"]}


def test_a_new_worker_takes_waiting_work_and_leaves_running_work(simulation):
    simulation.add_worker("old", max_num_seqs=2)
    for index in range(3):
        simulation.add(f"r{index}", [index], max_tokens=9)
    simulation.step()
    simulation.add_worker("new")
    simulation.plan()
    assert places(simulation) == {"old": ["r0", "r1"], "new": ["r2"]}


def test_a_moved_request_keeps_its_numerics_where_it_can(simulation):
    simulation.add_worker("lost", fingerprint="x")
    simulation.add("r", [1], max_tokens=30)
    simulation.step()
    simulation.add_worker("other", fingerprint="y")
    simulation.add_worker("same", fingerprint="x")
    for lost, heir in (("lost", "same"), ("same", "other")):
        simulation.remove_worker(lost)
        simulation.step()
        assert places(simulation)[heir] == ["r"]


def test_a_draining_worker_stays_until_its_requests_have_somewhere_to_go(simulation):
    simulation.add_worker()
    simulation.add("running", [1], max_tokens=30)
    simulation.step()
    simulation.core.drain_worker("w")
    simulation.add("new", [2], max_tokens=1)
    simulation.step()
    assert (places(simulation), simulation.core.drained()) == ({"w": ["running"]}, [])
    simulation.add_worker("heir")
    assert simulation.core.drained() == ["w"]


def test_the_last_worker_also_runs_what_was_waiting_when_its_drain_began(simulation):
    simulation.add_worker(max_num_seqs=1)
    for key in ("running", "waiting"):
        simulation.add(key, [1], max_tokens=3)
    simulation.step()
    simulation.core.drain_worker("w")
    simulation.add("late", [2], max_tokens=1)
    simulation.core.drain_worker("w")  # a second request to drain changes nothing
    while not simulation.core.drained():
        assert simulation.step()
    assert (simulation.finished, simulation.core.stranded()) == (["running", "waiting"], {"late"})


def test_when_all_workers_drain_the_last_finishes_what_has_begun(simulation):
    for name in "ab":
        simulation.add_worker(name, num_blocks=8)
        simulation.add(f"r{name}", [1], max_tokens=30)
    simulation.step()
    simulation.core.drain_worker("a")
    assert simulation.core.drained() == ["a"]
    simulation.remove_worker("a")
    simulation.core.drain_worker("b")
    while not simulation.core.drained():
        assert simulation.step() and not simulation.core.stranded()
    assert sorted(simulation.finished) == ["ra", "rb"] and simulation.core.counts["preemptions"]


def test_nothing_waits_for_a_stalled_worker(simulation):
    simulation.add_worker("warm", max_num_batched_tokens=200)
    simulation.add("first", [*PREFIX, 9], max_tokens=9)
    simulation.step()
    simulation.plan()
    simulation.add_worker("cold")
    simulation.add("second", [*PREFIX, 8], max_tokens=9)
    for is_stalled, keys in ((False, []), (True, ["second"])):
        if is_stalled:
            simulation.core.note_stall("warm")
        simulation.plan()
        assert places(simulation)["cold"] == keys


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("poison_length", [3, 40])
def test_a_request_that_crashes_workers_fails_alone(simulation, steps_in_flight, poison_length):
    worker, guilty, crashes = simulation.add_worker(steps_in_flight=steps_in_flight), [], 0
    simulation.add("before", [1] * 5, max_tokens=20, n=2)
    simulation.add("poison", [2] * poison_length + [99], max_tokens=20)
    simulation.add("after", [3] * 5, max_tokens=20, beam_width=2)
    while not guilty:
        simulation.plan()
        if 99 not in wire.ints(worker.inbox[0].token_ids):
            simulation.finish_step()
            continue
        crashes += 1
        guilty = simulation.remove_worker("w", crashed=True)
        worker = simulation.add_worker(steps_in_flight=steps_in_flight)
    assert (guilty, crashes) == (["poison"], 4)
    simulation.run_to_end()


def test_crashes_of_workers_that_were_dead_already_convict_nobody(simulation):
    simulation.add("r", [1], max_tokens=3)
    for _ in range(10):
        simulation.add_worker()
        simulation.plan()
        assert simulation.remove_worker("w", crashed=True) == []
    simulation.add_worker()
    simulation.run_to_end()


def test_a_prefill_that_gets_further_each_time_is_never_convicted(simulation):
    simulation.add("long", [1] * 200, max_tokens=1)
    for attempt in range(1, 6):
        simulation.add_worker(max_num_batched_tokens=4)
        for _ in range(5 * attempt):
            simulation.step()
        simulation.plan()
        assert simulation.remove_worker("w", crashed=True) == []
    simulation.add_worker()
    simulation.run_to_end()
