import pytest

from octavo_common import wire
from tests.support.simulation import Simulation


@pytest.fixture
def simulation():
    return Simulation()


def test_forks_copy_the_partial_block_in_one_step_and_the_last_keeps_it(simulation):
    worker = simulation.add_worker()
    simulation.add("r", [1] * 10, max_tokens=2, n=4)
    simulation.plan()
    prefill, decode = worker.inbox
    assert wire.ints(prefill.query_lens).tolist() == [10]
    assert wire.ints(decode.copies)[::2].tolist() == [2, 2, 2]
    assert simulation.pool().num_used == 2 + 4
    simulation.run_to_end()


def test_beams_share_the_batch_with_a_stream_that_never_sits_out(simulation):
    worker = simulation.add_worker()
    simulation.add("beams", [1] * 6, max_tokens=10, beam_width=3)
    simulation.add("stream", [2], max_tokens=20)
    rows = []
    for _ in range(6):
        simulation.plan()
        rows.append(len(wire.ints(worker.inbox[0].query_lens)))
        simulation.finish_step()
    assert rows == [2, 1, 4, 1, 4, 1]
    simulation.run_to_end()


@pytest.mark.parametrize("num_swap_blocks", [0, 20])
def test_sharing_survives_preemption(simulation, num_swap_blocks):
    simulation.add_worker(num_blocks=14, num_swap_blocks=num_swap_blocks, prefix_caching=False)
    simulation.add("first", [2] * 4, max_tokens=40)
    simulation.add("wide", [1] * 17, max_tokens=11, n=3)
    while not simulation.core.counts["preemptions"]:
        simulation.step()
    request = simulation.core.requests["wide"]
    if num_swap_blocks:
        assert (
            len(
                {
                    tuple(table.entries(0, 4))
                    for table in simulation.core.workers["w"]
                    .shared.swapped[request]
                    .tables.values()
                }
            )
            == 1
        )
    while request in simulation.core.queue:
        simulation.step()
    assert len({tuple(sequence.block_table.entries(0, 4)) for sequence in request.sequences}) == 1
    simulation.run_to_end()


@pytest.mark.parametrize(("num_swap_blocks", "swaps"), [(20, 1), (1, 0)])
def test_swapping_recomputes_nothing_unless_its_pool_is_full(simulation, num_swap_blocks, swaps):
    worker = simulation.add_worker(
        num_blocks=6, num_swap_blocks=num_swap_blocks, prefix_caching=False, steps_in_flight=1
    )
    simulation.add("a", [1] * 4, max_tokens=20)
    simulation.add("b", [2] * 4, max_tokens=20)
    simulation.run_to_end()
    assert (simulation.core.counts["preemptions"], simulation.core.counts["swaps"]) == (1, swaps)
    assert (worker.num_tokens_computed == 2 * 23) == bool(swaps)


def test_forks_that_are_preempted_before_their_first_token_score_the_prompt_once(simulation):
    simulation.add_worker()
    simulation.add("r", [1, 2, 3, 4, 5, 6, 7], max_tokens=2, n=2, prompt_logprobs=True)
    simulation.plan()
    simulation.remove_worker("w")
    simulation.add_worker()
    simulation.run_to_end()
    assert len(simulation.scores["r"]) == 6


def test_a_choice_that_has_ended_gives_up_its_slot(simulation):
    simulation.add_worker(max_num_seqs=2)
    simulation.add("pair", [1], max_tokens=50, n=2)
    simulation.stop_after["pair", 0] = 1
    simulation.add("next", [2], max_tokens=1)
    simulation.run_to_end()
    assert simulation.finished == ["next", "pair"]


@pytest.mark.parametrize("where", ["queued", "swapped", "recomputing"])
def test_a_stop_string_may_arrive_wherever_its_choice_is(simulation, where):
    simulation.add_worker(num_blocks=14, num_swap_blocks=20, prefix_caching=False)
    simulation.add("first", [2] * 4, max_tokens=40 if where == "swapped" else 1)
    simulation.add("wide", [1] * 17, max_tokens=11, n=3)
    request = simulation.core.requests["wide"]
    while not (
        simulation.core.counts["swaps"] if where == "swapped" else simulation.outputs["wide", 0]
    ):
        simulation.step()
    if where != "swapped":
        simulation.remove_worker("w")
        simulation.add_worker(max_num_batched_tokens=3)
    if where == "recomputing":  # the first choice computes the blocks that all three share
        simulation.step()
        assert request.sequences[0].is_prefilling and not request.sequences[1].is_on_worker
    simulation.cut_short.add(("wide", 0))
    simulation.core.stop_choice("wide", 0)
    simulation.run_to_end()
    assert {("wide", 1), ("wide", 2)} <= simulation.ended
