"""KV groups with sliding windows. test_properties.py mixes them with all else."""

import math

import pytest

from octavo_common.cache_specs import FullAttention, SlidingWindow, group_layers
from octavo_scheduler.core.limits import Speculation
from octavo_scheduler.core.request.block_table import NO_BLOCK
from tests.support.servers import random_prompt
from tests.support.simulation import Simulation

WINDOW, BLOCK_SIZE = 32, 4


def toy_prompt(length, seed=0):
    return random_prompt(length, seed, vocab_size=11)


@pytest.mark.parametrize(
    ("sliding", "full", "windows"),
    [(32, 0, (9,)), (15, 3, (0, *[9] * 5)), (52, 10, (0, *[9] * 6)), (1, 27, (*[0] * 9, 9))],
)
def test_layers_with_one_window_share_groups_of_one_size(sliding, full, windows):
    layers = [9] * sliding + [0] * full
    specs, groups = group_layers(
        [SlidingWindow(w) if w else FullAttention() for w in layers], [1] * len(layers)
    )
    assert specs == tuple(SlidingWindow(w) if w else FullAttention() for w in windows)
    assert [windows[group] for group in groups] == layers


@pytest.mark.parametrize("speculation", [Speculation(), Speculation("ngram", 3)])
@pytest.mark.parametrize("windows", [(WINDOW,), (0, WINDOW, WINDOW)])
@pytest.mark.parametrize("prompt_len", [1, 5 * WINDOW, 10 * WINDOW - 1])
def test_ten_windows_hold_no_more_blocks_than_one_and_a_step(windows, prompt_len, speculation):
    simulation, budget, length = Simulation(), 12, 10 * WINDOW
    worker = simulation.add_worker(
        num_blocks=999,
        block_size=BLOCK_SIZE,
        max_num_batched_tokens=budget,
        windows=windows,
        speculation=speculation,
    )
    simulation.add("r", toy_prompt(prompt_len), max_tokens=length - prompt_len)
    (sequence,) = simulation.core.requests["r"].sequences
    most = 0
    while simulation.core.requests:
        simulation.plan()
        held = [block for block in sequence.block_table.groups[-1] if block != NO_BLOCK]
        full = len(sequence.block_table) * windows.count(0)
        assert simulation.pool().num_used == full + len(held) * windows.count(WINDOW)
        most = max(most, len(held))
        simulation.finish_step()
    simulation.run_to_end()
    # The blocks that the first token's window and the step's other tokens can touch.
    step = budget if prompt_len > 1 else 1 + speculation.fixed_depth
    assert WINDOW // BLOCK_SIZE < most <= math.ceil((WINDOW + step - 1) / BLOCK_SIZE) + 1
    assert worker.num_tokens_computed >= length - 1


def test_a_pool_of_one_window_and_a_step_serves_any_length():
    simulation = Simulation()
    worker = simulation.add_worker(num_blocks=13, windows=(WINDOW,))
    assert worker.limits.max_len() > 10**9
    simulation.add("r", toy_prompt(300), max_tokens=100)
    simulation.run_to_end()
    assert worker.num_tokens_computed == 399


def test_blocks_behind_a_window_still_serve_the_prefix_cache_until_they_are_evicted():
    simulation, prompt = Simulation(), toy_prompt(200)
    simulation.add_worker(num_blocks=130, windows=(0, WINDOW))
    prompts = {"first": prompt, "middle": [*prompt[:101], 0], "other": toy_prompt(100, 1)}
    for key, each in (prompts | {"end": [*prompt, 0], "start": [*prompt[:41], 0]}).items():
        simulation.add(key, each, max_tokens=1)
        simulation.run_to_end()
        simulation.check_blocks()
    cached = {"first": 0, "middle": 100, "other": 0, "end": 200, "start": 0}
    assert simulation.cached_tokens == cached


def test_a_prompt_waits_until_its_whole_window_fits_and_so_is_not_preempted():
    simulation = Simulation()
    simulation.add_worker(num_blocks=17, windows=(WINDOW,))
    simulation.add("first", toy_prompt(40), max_tokens=30)
    simulation.add("second", toy_prompt(100, 1), max_tokens=2)
    simulation.run_to_end()
    assert simulation.finished == ["first", "second"] and not simulation.core.counts["preemptions"]
