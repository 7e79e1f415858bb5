import pytest

from octavo_common import wire
from octavo_scheduler.core.request.draws import draws
from tests.support.simulation import Simulation


@pytest.fixture
def simulation():
    return Simulation()


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_two_prompts_that_do_not_fit_together_do_not_thrash(simulation, steps_in_flight):
    worker = simulation.add_worker(
        num_blocks=10, max_num_batched_tokens=3, steps_in_flight=steps_in_flight
    )
    simulation.add("a", [1] * 28, max_tokens=4)
    simulation.add("b", [2] * 28, max_tokens=4)
    simulation.run_to_end()
    assert simulation.core.counts["preemptions"] == 0
    assert worker.num_tokens_computed == 2 * (28 + 3)


def test_output_is_never_reserved(simulation):
    simulation.add_worker()
    simulation.add("a", [1] * 5, max_tokens=200)
    simulation.plan()
    assert simulation.pool().num_used == 2


def test_the_newest_is_preempted_and_finishes_last(simulation):
    simulation.add_worker(num_blocks=6)
    for key in "abc":
        simulation.add(key, [ord(key)] * 4, max_tokens=16)
    while not simulation.core.counts["preemptions"]:
        simulation.step()
    assert [each.id for each in simulation.core.queue] == ["c"]
    simulation.run_to_end()
    assert simulation.finished == ["a", "b", "c"]


def test_a_small_request_does_not_overtake_one_that_waits_for_blocks(simulation):
    simulation.add_worker(num_blocks=8)
    simulation.add("running", [1] * 12, max_tokens=8)
    simulation.add("large", [2] * 24, max_tokens=1)
    simulation.add("small", [3], max_tokens=1)
    simulation.run_to_end()
    assert simulation.finished == ["running", "large", "small"]


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill(simulation):
    worker = simulation.add_worker(max_num_batched_tokens=8, steps_in_flight=1)
    simulation.add("stream", [1], max_tokens=50)
    simulation.add("long", [2] * 70, max_tokens=1)
    for _ in range(10):
        simulation.plan()
        assert wire.ints(worker.inbox[0].query_lens).tolist() == [1, 7]
        simulation.finish_step()
    assert len(simulation.outputs["stream", 0]) == 10


def test_the_second_step_names_the_token_that_the_first_will_sample(simulation):
    worker = simulation.add_worker()
    simulation.add("a", [5, 6], max_tokens=3)
    simulation.add("b", [7], max_tokens=3)
    simulation.plan()
    assert [wire.ints(step.token_ids).tolist() for step in worker.inbox] == [[5, 6, 7], [-1, -2]]


def test_a_request_too_long_for_this_worker_does_not_block_the_queue(simulation):
    simulation.add_worker(num_blocks=2)
    simulation.add("long", [1], max_tokens=20)
    simulation.add("short", [1], max_tokens=1)
    simulation.step()
    assert simulation.finished == ["short"]
    assert simulation.core.stranded() == {"long"}
    simulation.add_worker("larger")
    simulation.run_to_end()


def test_draws_are_uniform_and_depend_on_each_argument():
    values = [each for seed in (-(2**63), 0, 1) for c in (0, 1) for each in draws(seed, c, 0, 512)]
    assert len(set(values)) > 3060
    for tenth in range(10):
        assert 240 < sum(int(value * 10) == tenth for value in values) < 360


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_preempted_request_returns_only_when_it_can_advance(simulation, steps_in_flight):
    simulation.add_worker(
        num_blocks=12, block_size=16, max_num_batched_tokens=256, steps_in_flight=steps_in_flight
    )
    simulation.add("a", [1] * 17, max_tokens=15)
    simulation.add("b", [2] * 159, max_tokens=10)
    simulation.run_to_end()
    assert simulation.core.counts["preemptions"] == 1


@pytest.mark.parametrize(
    "field", ["logprob_ids", "logprobs", "requested_logprobs", "skipped_samples", "draft_token_ids"]
)
def test_a_step_of_plain_decodes_refuses_a_result_with_a_field_that_it_did_not_ask_for(field):
    simulation = Simulation()
    worker = simulation.add_worker()
    simulation.add("plain", [1], max_tokens=40)
    for _ in range(3):
        simulation.step()
    step = simulation.core.workers["w"].in_flight[0]
    result = worker.run(worker.inbox[0])
    assert not step.extras and step.is_answered_by(result, 128)
    setattr(result, field, bytes(4))
    assert not step.is_answered_by(result, 128)
