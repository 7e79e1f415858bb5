"""A step's size, and the work to plan it, depend on neither the context nor the queue."""

from unittest import mock

import pytest

from benchmarks import simulated_workers
from octavo_scheduler.core import placement
from octavo_scheduler.core.kv.prefix_cache import PrefixCache
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.params import LogitBias, Params, SamplingParams
from tests.support.simulation import Simulation


def run_steps(core, count):
    """Returns the size of each step's message. Workers have one step in flight."""
    sizes = []
    for _ in range(count):
        for worker, step in core.plan():
            sizes.append((message := step.message().step).ByteSize())
            core.apply(worker, simulated_workers.answer(message))
    return sizes


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_a_steps_size_depends_on_neither_the_context_nor_the_history_nor_the_bias():
    def sizes(prompt_len, sampling):
        core = Scheduler()
        core.add_worker("w", Limits(4096, 16, 8, 1 << 16, steps_in_flight=1))
        core.add("r", [1] * prompt_len, Params(99, 50, frozenset([2]), sampling, n=8), range(8))
        return run_steps(core, 40)[2:]

    bias = LogitBias.pack(dict.fromkeys(range(49152), 1.0))
    edited = SamplingParams(repetition_penalty=1.2, logit_bias=bias)
    assert sizes(32_000, edited) == sizes(32, SamplingParams())


def test_choices_that_share_a_prompt_share_its_block_table_on_the_wire_even_after_a_move():
    core = Scheduler()
    core.add("r", [1] * 20_000, Params(99, n=128), range(128))
    for _ in range(2):
        core.add_worker("w", Limits(4096, 16, 128, 1 << 16, steps_in_flight=1))
        assert sum(run_steps(core, 3)) < 4 * 20_000 + 32_000
        core.remove_worker("w")


@pytest.mark.parametrize("num_waiting", [100, 1000])
def test_placement_looks_a_bounded_way_down_the_queue(num_waiting):
    core = Scheduler()
    core.add_worker("small", Limits(8, 16, 8, 256, steps_in_flight=1))
    core.add_worker("full", Limits(4096, 16, 1, 256, steps_in_flight=1))
    for index in range(1 + num_waiting):
        core.add(f"r{index}", [index], Params(1000), [0])
    run_steps(core, 1)
    with spy(placement, "eligible_workers") as looks:
        run_steps(core, 1)
    assert 0 < looks.call_count <= 2 * placement.LOOK_AHEAD


def test_each_request_is_placed_once():
    core = Scheduler()
    for index in range(8):
        core.add_worker(f"w{index}", Limits(4096, 16, 4, 256, steps_in_flight=1))
    for index in range(100):
        core.add(f"r{index}", [index] * 20, Params(1 + index % 7), [0])
    with spy(placement, "eligible_workers") as looks:
        run_steps(core, 50)
    assert not core.requests and looks.call_count == 100


def test_requests_that_no_worker_can_hold_hide_nothing_behind_them():
    simulation = Simulation()
    simulation.add_worker(num_blocks=2)
    for index in range(2 * placement.LOOK_AHEAD):
        simulation.add(f"long{index}", [1], max_tokens=20)
    simulation.add("short", [1], max_tokens=1)
    simulation.step()
    assert simulation.finished == ["short"]


@pytest.mark.parametrize("waits_for", ["blocks", "a prefix"])
def test_a_waiting_prompt_is_not_looked_up_again_at_every_step(waits_for):
    core, prefix = Scheduler(), [1] * 3200
    core.add_worker("w", Limits(500, 16, 8, 32, steps_in_flight=1))
    core.add("first", prefix, Params(1000), [0])
    if waits_for == "blocks":
        run_steps(core, 200)
    core.add("second", prefix + [2] * (4700 if waits_for == "blocks" else 1), Params(1), [0])
    run_steps(core, 2)
    with spy(PrefixCache, "find") as finds, spy(PrefixCache, "num_reusable_tokens") as counts:
        run_steps(core, 50)
    assert len(core.queue) == 1
    assert finds.call_count == counts.call_count == 0
    run_steps(core, 1300)
    assert not core.requests
