"""How the core spends steps on constrained requests. test_properties.py checks their answers."""

from itertools import count

import pytest

from octavo_scheduler.params import Params
from tests.support.simulation import Simulation
from tests.support.toy_model import GRAMMAR, continuation, expected_sample


def long_prompt():
    """One whose constrained answer runs to its 20 tokens."""
    prompts = (list(map(int, str(number))) for number in count(1))
    return next(p for p in prompts if len(expected_sample(p, Params(20, grammar=GRAMMAR), 0)) == 20)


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


def test_beside_a_plain_stream_it_keeps_that_streams_pace(constrained):
    """So it neither sits out every other step, nor makes the steps longer on the whole."""
    constrained.add("plain", [1], max_tokens=40)
    leads = []
    while "constrained" in constrained.core.groups:
        constrained.step()
        leads.append(
            len(constrained.outputs["constrained", 0]) - len(constrained.outputs["plain", 0])
        )
    assert min(leads) == 0 < max(leads) and leads.count(0) > len(leads) / 3
    constrained.run_to_end()


def test_a_late_mask_holds_up_nobody_else(constrained):
    constrained.mask_delay = 1000
    constrained.add("plain", [1], max_tokens=40)
    for _ in range(41):
        constrained.step()
    assert constrained.finished == ["plain"]
    constrained.run_to_end()
