"""Any order of arrivals, cancels, steps and lost workers gives each request its own answer."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support.simulation import VOCAB_SIZE, Simulation

tokens = st.integers(0, VOCAB_SIZE - 1)


class Core(RuleBasedStateMachine):
    def __init__(self, steps_in_flight):
        super().__init__()
        self.simulation, self.steps_in_flight = Simulation(), steps_in_flight

    @initialize(
        block_size=st.integers(1, 4),
        num_blocks=st.integers(3, 8),
        max_num_seqs=st.integers(1, 6),
        max_num_batched_tokens=st.integers(1, 12),
        workers=st.sampled_from(["a", "ab"]),
    )
    def start(self, workers, **limits):
        self.limits = limits | {"steps_in_flight": self.steps_in_flight}
        self.max_len = limits["block_size"] * limits["num_blocks"]
        for name in workers:
            self.simulation.add_worker(name, **self.limits)

    @rule(data=st.data(), stop_ids=st.frozensets(tokens, max_size=1))
    def arrive(self, data, stop_ids):
        prompt = data.draw(st.lists(tokens, min_size=1, max_size=self.max_len - 1))
        room = self.max_len - len(prompt)
        max_tokens = room - data.draw(st.integers(0, room - 1))  # long answers crowd the pool
        key = f"r{len(self.simulation.requests)}"
        self.simulation.add(key, prompt, max_tokens=max_tokens, stop_ids=stop_ids)

    @precondition(lambda self: self.simulation.requests)
    @rule(data=st.data())
    def cancel(self, data):
        self.simulation.cancel(data.draw(st.sampled_from(list(self.simulation.requests))))

    @rule()
    def plan(self):
        self.simulation.plan()

    @rule(count=st.integers(1, 6))
    def step(self, count):
        for _ in range(count):
            self.simulation.step()
            self.simulation.check_blocks()

    @rule()
    def replace_worker(self):
        self.simulation.remove_worker("a")
        self.simulation.add_worker("a", **self.limits)

    @invariant()
    def blocks_are_accounted_for(self):
        self.simulation.check_blocks()

    def teardown(self):
        self.simulation.run_to_end()


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_core(steps_in_flight):
    run_state_machine_as_test(
        lambda: Core(steps_in_flight), settings=settings(max_examples=200, stateful_step_count=40)
    )
