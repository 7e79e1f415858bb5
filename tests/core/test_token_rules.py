"""How the core spends steps on requests with token rules. test_properties.py checks the answers."""

from octavo_scheduler.token_rules import Marker, ReasoningBudget, TokenRules
from tests.support.simulation import Simulation
from tests.support.toy_model import RULES, VOCAB_SIZE


def run(rules):
    """Beside a plain stream."""
    simulation = Simulation()
    simulation.add_worker(steps_in_flight=2)
    simulation.add("ruled", [1, 2], max_tokens=40, rules=rules)
    simulation.add("plain", [1], max_tokens=40)
    simulation.run_to_end()
    return simulation


def test_a_budget_that_is_not_reached_changes_no_step():
    budget = ReasoningBudget(1000, None, Marker(({},), (0,)))
    assert run(TokenRules(VOCAB_SIZE, budget=budget)).sent == run(None).sent


def test_a_spent_budget_pauses_before_each_of_the_markers_two_tokens_and_after_them():
    assert len(run(RULES[3]).sent) == len(run(None).sent) + 3


def test_with_long_bad_words_a_stream_keeps_a_plain_ones_pace():
    assert len(run(RULES[1]).sent) == len(run(None).sent)
