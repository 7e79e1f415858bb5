"""How the core spends steps on constrained requests. test_properties.py checks their answers."""

from itertools import count
from unittest import mock

import pytest

from octavo_common import wire
from octavo_scheduler.core.tasks.constrained import Constrained
from octavo_scheduler.params import Params
from tests.support.simulation import Simulation
from tests.support.toy_model import GRAMMAR, RULES, continuation, expected_sample


def long_prompt(length=20):
    """One whose constrained answer runs to that length."""
    params = Params(length, grammar=GRAMMAR)
    prompts = (list(map(int, str(number))) for number in count(1))
    return next(p for p in prompts if len(expected_sample(p, params, 0)) == length)


@pytest.fixture
def constrained():
    simulation = Simulation()
    simulation.add_worker(max_num_batched_tokens=64)
    prompt = long_prompt()
    simulation.add("constrained", prompt, max_tokens=20, grammar=GRAMMAR, logprobs=True)
    return simulation


def test_forced_tokens_take_no_steps_of_their_own(constrained):
    constrained.run_to_end()
    prompt, output = constrained.requests["constrained"][0], constrained.outputs["constrained", 0]
    position = num_samples = 0
    while position < len(output):
        position += len(continuation(prompt, output[:position]).forced) + 1
        num_samples += 1
    assert len(constrained.sent) == num_samples < 0.8 * len(output)


def test_beside_another_stream_two_steps_stay_in_flight_and_each_gives_both_a_token():
    simulation = Simulation()
    worker = simulation.add_worker()
    simulation.add("plain", [1], max_tokens=40)
    simulation.add("constrained", long_prompt(), max_tokens=20, grammar=GRAMMAR)
    for length in range(1, 21):
        simulation.step()
        assert len(worker.inbox) == 1  # the step after the one that has just finished
        assert [len(simulation.outputs[key, 0]) for key in simulation.requests] == [length] * 2
    assert not worker.num_skipped
    simulation.run_to_end()


def test_on_a_slow_link_it_stops_sending_rows_that_would_be_skipped():
    simulation = Simulation()
    worker = simulation.add_worker(num_blocks=999)
    worker.receive_masks = lambda _: None
    simulation.add("plain", [1], max_tokens=900)
    simulation.add("ruled", [1], max_tokens=300, rules=RULES[1])
    while "ruled" in simulation.core.requests:
        simulation.step()
    assert 0 < worker.num_skipped < 30 and len(simulation.outputs["plain", 0]) < 650
    simulation.run_to_end()


def test_with_one_step_in_flight_it_also_stops_sending_rows_that_would_be_skipped():
    simulation = Simulation()
    worker = simulation.add_worker(num_blocks=999, steps_in_flight=1)
    worker.receive_masks = lambda _: None
    simulation.add("plain", [1], max_tokens=900)
    simulation.add("constrained", long_prompt(60), max_tokens=60, grammar=GRAMMAR)
    while "constrained" in simulation.core.requests:
        simulation.step()
        simulation.plan()  # before the grammar has answered
    assert 0 < worker.num_skipped < 15
    simulation.run_to_end()


def test_masks_that_each_take_a_step_to_arrive_give_a_token_in_every_other_step():
    simulation = Simulation()
    worker = simulation.add_worker(num_blocks=999)
    receive = worker.receive_masks
    # A mask is lost if its step is the next to run, and so has begun.
    worker.receive_masks = lambda masks: masks.step_id == worker.inbox[0].id or receive(masks)
    prompt = long_prompt()
    simulation.add("plain", [1], max_tokens=900)
    simulation.add("constrained", prompt, max_tokens=20, grammar=GRAMMAR)
    while "constrained" in simulation.core.requests:
        simulation.step()
    assert worker.num_skipped and len(simulation.outputs["plain", 0]) < 50
    simulation.run_to_end()


def test_a_grammar_that_is_known_to_be_slow_gets_no_late_sample_for_the_worker_to_wait_for():
    simulation = Simulation()
    worker = simulation.add_worker()
    simulation.add("plain", [1], max_tokens=40)
    simulation.add("constrained", long_prompt(), max_tokens=20, grammar=GRAMMAR)
    simulation.core.set_continuation("constrained", 0, None)
    simulation.plan()
    assert len(worker.inbox) == 2 and not any(step.late_samples for step in worker.inbox)
    while "plain" not in simulation.finished:
        assert not any(step.late_samples for step in worker.inbox)
        simulation.step()
        simulation.plan()  # as in the engine, planning comes before the grammar is asked
        simulation.core.set_continuation("constrained", 0, None)
    simulation.run_to_end()


def test_one_grammars_answer_costs_no_look_at_the_other_requests():
    simulation = Simulation()
    simulation.add_worker(max_num_seqs=32, max_num_batched_tokens=256, num_blocks=256)
    simulation.add("plain", [1], max_tokens=40)
    for key in range(20):
        simulation.add(key, long_prompt(), max_tokens=20, grammar=GRAMMAR)
    simulation.step()
    simulation.plan()
    with mock.patch.object(Constrained, "late_mask", return_value=None) as looks:
        simulation.core.set_continuation(7, 0, continuation(long_prompt(), []))
        simulation.core.late_masks()
    assert 0 < looks.call_count <= 2


def test_the_worker_is_told_not_to_wait_for_the_mask_of_a_cancelled_request(constrained):
    constrained.add("plain", [1], max_tokens=40)
    constrained.plan()
    constrained.cancel("constrained")
    ((_, masks),) = constrained.core.late_masks()
    assert masks.step_id == 1 and wire.ints(masks.masked_samples)[1] == wire.NO_MASK


def test_a_late_mask_holds_up_nobody_else(constrained):
    constrained.mask_delay = 1000
    constrained.add("plain", [1], max_tokens=40)
    for _ in range(41):
        constrained.step()
    assert constrained.finished == ["plain"]
    constrained.run_to_end()
