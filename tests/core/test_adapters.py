"""Which worker gets which adapter, and when. test_properties.py mixes adapters with all else."""

import pytest

from octavo_common import wire
from octavo_scheduler.core.placement import LOOK_AHEAD
from octavo_scheduler.params import Adapter
from tests.support.simulation import Simulation
from tests.support.toy_worker import TOO_LARGE

A, B, C = (Adapter(name, (name.encode(),) * 3) for name in "abc")
PROMPT = [1, 2, 3, 4, 5, 6, 7, 8, 9]


def serve(simulation, *each, max_tokens=3):
    for adapter in each:
        simulation.add(len(simulation.requests), PROMPT, max_tokens=max_tokens, adapter=adapter)
    simulation.run_to_end()


def held(worker):
    return {data[:1].decode() for data in worker.adapters.values()}


def test_the_least_recently_used_is_evicted():
    simulation = Simulation()
    worker = simulation.add_worker(max_loras=2)
    for adapter in (A, B, A, C):
        serve(simulation, adapter)
    assert held(worker) == {"a", "c"} and simulation.core.counts["adapter_loads"] == 3


def test_a_worker_that_holds_the_adapter_is_preferred():
    simulation = Simulation()
    workers = [simulation.add_worker(name, prefix_caching=False) for name in "xy"]
    for adapters in [(A, B), (B,), (A,), (B, A, A, B, B, A)]:
        serve(simulation, *adapters)
    assert sorted(map(list, map(held, workers))) == [["a"], ["b"]]


@pytest.mark.parametrize("max_loras", [1, 8])
def test_no_worker_idles_while_another_has_several_streams_of_an_adapter(max_loras):
    simulation = Simulation()
    workers = [simulation.add_worker(name, max_loras=max_loras) for name in "xy"]
    serve(simulation, A, B)
    for index in range(4):
        simulation.add(f"stream{index}", [index], max_tokens=30, adapter=A)
        for _ in range(3):
            simulation.step()
    assert [len(state.running) for state in simulation.core.workers.values()] == [2, 2]
    assert all("a" in held(worker) for worker in workers)


def test_only_the_same_adapter_shares_a_prefix():
    simulation = Simulation()
    simulation.add_worker()
    for adapter in (None, A, B, A, None):
        serve(simulation, adapter)
    assert list(simulation.cached_tokens.values()) == [0, 0, 0, 8, 8]


def test_while_a_request_waits_for_a_slot_only_those_with_no_adapter_pass_it():
    simulation = Simulation()
    simulation.add_worker(max_loras=1)
    simulation.add("long", PROMPT, max_tokens=30, adapter=A)
    simulation.step()
    waiting = {f"b{index}": B for index in range(2 * LOOK_AHEAD)}
    for key, adapter in (waiting | {"a": A, "base": None}).items():
        simulation.add(key, PROMPT, max_tokens=2, adapter=adapter)
    simulation.run_to_end()
    assert simulation.finished == ["base", "long", *waiting, "a"]


def test_streams_go_on_while_an_adapter_comes_in_pieces():
    simulation = Simulation()
    simulation.add_worker()
    simulation.add("large", PROMPT, max_tokens=1, adapter=Adapter("large", (b"x",) * 20))
    simulation.add("base", PROMPT, max_tokens=15)
    simulation.run_to_end()
    assert simulation.finished == ["base", "large"]


def test_a_stream_that_moves_takes_its_adapter_to_a_worker_that_joined_later():
    simulation = Simulation()
    simulation.add_worker("x")
    simulation.add("r", PROMPT, max_tokens=20, adapter=A)
    while len(simulation.outputs["r", 0]) < 5:
        simulation.step()
    simulation.remove_worker("x", crashed=True)
    later = simulation.add_worker("y")
    simulation.run_to_end()
    assert held(later) == {"a"} and len(simulation.outputs["r", 0]) == 20


def test_an_adapter_that_a_worker_cannot_load_fails_its_requests_and_frees_its_slot():
    simulation = Simulation()
    worker = simulation.add_worker(max_loras=1)
    simulation.add("bad", PROMPT, max_tokens=3, adapter=Adapter("bad", (TOO_LARGE,)))
    simulation.add("good", PROMPT, max_tokens=3, adapter=A)
    while simulation.step():
        pass
    assert simulation.outputs.pop(("bad", None)) == [wire.NO_TOKEN]
    del simulation.requests["bad"]
    simulation.run_to_end()
    assert held(worker) == {"a"}


def test_then_another_worker_is_tried_and_the_first_is_not_sent_it_again():
    simulation, large = Simulation(), Adapter("large", (TOO_LARGE,))
    small = simulation.add_worker("small", max_num_seqs=1)
    simulation.add_worker("roomy", max_num_seqs=1).has_memory = True
    serve(simulation, large)
    assert simulation.core.workers["small"].num_steps == 1
    serve(simulation, large, large, large)
    assert simulation.core.workers["small"].num_steps == 1 and not small.adapters
