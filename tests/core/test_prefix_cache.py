import pytest

from tests.support.simulation import Simulation

A, B, C = [1] * 4, [2] * 4, [3] * 4  # a block each


@pytest.fixture
def simulation():
    simulation = Simulation()
    simulation.add_worker(num_blocks=8)
    return simulation


def cached_tokens(simulation, prompt, max_tokens=1, **settings):
    key = f"r{len(simulation.requests)}"
    simulation.add(key, prompt, max_tokens=max_tokens, **settings)
    simulation.run_to_end()
    return simulation.cached_tokens[key]


def test_equal_second_blocks_after_different_first_blocks_do_not_match(simulation):
    assert cached_tokens(simulation, [*A, *C, 9]) == 0
    assert cached_tokens(simulation, [*B, 9]) == 0
    assert cached_tokens(simulation, [*B, *C, 9]) == 4
    assert cached_tokens(simulation, [*A, *C, 8]) == 8


def test_requests_that_await_one_block_reserve_their_cached_prefix_once():
    simulation = Simulation()
    simulation.add_worker(num_blocks=12, max_num_batched_tokens=32)
    prefix = [*A, *B, *C, *A]
    cached_tokens(simulation, [*prefix, 9])
    prompt = [*prefix, *B, 9]
    simulation.add("scored", prompt, max_tokens=0, prompt_logprobs=True)  # takes no cached block
    simulation.plan()
    simulation.add("a", prompt, max_tokens=1)
    simulation.add("b", prompt, max_tokens=1)
    simulation.plan()
    assert len(simulation.core.queue.placed) == 2
    simulation.run_to_end()
    assert simulation.cached_tokens["a"] == simulation.cached_tokens["b"] == 20


def test_a_request_cancelled_before_its_step_ran_leaves_no_hit(simulation):
    simulation.add("first", [*A, *B, 9], max_tokens=1)
    simulation.plan()
    simulation.cancel("first")
    assert cached_tokens(simulation, [*A, *B, 9]) == 0


def test_a_prompt_found_whole_computes_its_last_token_in_a_block_of_its_own(simulation):
    cached_tokens(simulation, A + B)
    named = dict(simulation.pool().block_by_hash)
    simulation.add("again", A + B, max_tokens=1)
    simulation.plan()
    first, last = simulation.core.requests["again"].sequences[0].block_table.entries()
    assert first in named.values() and last not in named.values()
    simulation.run_to_end()
    assert simulation.pool().block_by_hash == named


def test_generated_blocks_serve_the_next_turn(simulation):
    cached_tokens(simulation, A, max_tokens=9)
    assert cached_tokens(simulation, A + simulation.outputs["r0", 0] + B) == 12


def test_salts_keep_tenants_apart(simulation):
    hits = [cached_tokens(simulation, [*A, 9], cache_salt=salt) for salt in ("", "a", "b", "a", "")]
    assert hits == [0, 0, 0, 4, 4]


def test_the_least_recently_used_goes_first_and_from_its_end(simulation):
    for prompt in (A * 3, B * 3, A * 3, C * 2):  # eight blocks are kept, and one more is needed
        cached_tokens(simulation, [*prompt, 9])
    assert cached_tokens(simulation, [*A * 3, 9]) == 12
    assert cached_tokens(simulation, [*B * 3, 9]) == 8


def test_prompt_logprobs_are_computed_though_the_prompt_is_cached(simulation):
    cached_tokens(simulation, [*A, *B, 9])
    assert cached_tokens(simulation, [*A, *B, 9], max_tokens=0, prompt_logprobs=True) == 0


def test_with_the_cache_off_nothing_is_kept():
    simulation = Simulation()
    simulation.add_worker(prefix_caching=False)
    assert [cached_tokens(simulation, [*A, 9]) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("leader_is_cancelled", [False, True])
def test_a_burst_computes_its_prefix_once_and_does_not_block_the_queue(leader_is_cancelled):
    simulation = Simulation()
    worker = simulation.add_worker(max_num_batched_tokens=64)
    for index in range(5):
        simulation.add(f"r{index}", [*A * 10, index], max_tokens=1)
    simulation.add("other", B, max_tokens=1)
    simulation.plan()
    assert set(simulation.cached_tokens) == {"r0", "other"}
    if leader_is_cancelled:
        simulation.cancel("r0")
    simulation.run_to_end()
    assert worker.num_tokens_computed == 40 * (1 + leader_is_cancelled) + 5 + 4
