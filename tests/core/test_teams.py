"""Turns between teams. test_properties.py mixes teams with all else."""

import random
from collections import Counter
from itertools import count

import pytest

from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.params import Params
from octavo_scheduler.teams import Team
from tests.support.simulation import Simulation


class Callers:
    """Teams that each keep a number of requests open."""

    def __init__(self, *teams, **limits):
        self.simulation, self._numbers, self._rng = Simulation(), count(), random.Random(0)
        self.simulation.add_worker(**{"num_blocks": 1024} | limits)
        for team in teams:
            self.simulation.core.queue.follow(team)

    def add(self, team, max_tokens=20, prompt_len=4, **settings):
        key, prompt = f"{team}{next(self._numbers)}", self._rng.choices(range(1, 9), k=prompt_len)
        self.simulation.add(key, prompt, max_tokens=max_tokens, team=team, **settings)
        return key

    def keep_open(self, num_steps, **shapes):
        """Returns each team's prompt tokens and generated tokens in those steps."""
        before = self.tokens()
        for _ in range(num_steps):
            counts = Counter(each.params.team for each in self.simulation.core.requests.values())
            for team, (number, *shape) in shapes.items():
                for _ in range(number - counts[team]):
                    self.add(team, *shape)
            self.simulation.step()
        return self.tokens() - before

    def running(self):
        return Counter(each.params.team for each in self.simulation.core.workers["w"].running)

    def tokens(self):
        tokens = Counter()
        for key, (prompt, params) in self.simulation.requests.items():
            if output := self.simulation.outputs[key, 0]:
                tokens[params.team] += len(prompt) + len(output)
        return tokens


@pytest.mark.parametrize("slots", [1, 8])
@pytest.mark.parametrize("priority", [0, -1000])
def test_a_newcomer_gets_the_next_free_slot_whatever_the_others_priority(slots, priority):
    callers = Callers(max_num_seqs=slots)
    for index in range(24):
        callers.add("a", 10 + index, priority=priority)
    callers.keep_open(5)
    newcomer = callers.add("b", priority=1000)
    callers.simulation.run_to_end()
    assert list(callers.simulation.cached_tokens).index(newcomer) == slots


@pytest.mark.parametrize("num_blocks", [1024, 40], ids=["short of slots", "short of blocks"])
@pytest.mark.parametrize("weight", [1, 3])
def test_saturating_teams_get_tokens_by_weight_whatever_their_requests(weight, num_blocks):
    callers = Callers(Team("a", weight), Team("b"), num_blocks=num_blocks)
    shapes = {"a": (12, 8, 20), "b": (100, 40, 2)}
    callers.keep_open(400, **shapes)
    tokens = callers.keep_open(1200, **shapes)
    assert tokens["a"] / tokens["b"] == pytest.approx(weight, rel=0.1)


def test_a_team_that_is_alone_has_every_slot_and_owes_nothing_for_that():
    callers = Callers(Team("a", 0.01), Team("b", 0.01))
    callers.keep_open(3, b=(1, 1))
    callers.keep_open(305, a=(20,))
    assert callers.running() == {"a": 8}
    callers.keep_open(40, a=(20,), b=(20,))
    tokens = callers.keep_open(200, a=(20,), b=(20,))
    assert tokens["a"] == pytest.approx(tokens["b"], rel=0.15)


def test_tokens_that_a_team_had_while_nobody_waited_are_no_debt():
    callers = Callers(max_num_seqs=1)
    callers.add("b", 200)
    callers.simulation.run_to_end()
    for team in "aaaab":
        callers.add(team, 2)
    callers.simulation.run_to_end()
    assert "".join(key[0] for key in callers.simulation.finished) == "babaaa"


def test_a_team_pays_for_the_slots_that_its_wide_requests_keep_empty_and_is_still_served():
    def run(n):
        callers = Callers(max_num_seqs=16, max_num_batched_tokens=64)
        for step in range(1500):
            teams = Counter(each.params.team for each in callers.simulation.core.requests.values())
            if not teams["a"]:
                callers.add("a", 1, n=n)
            for _ in range(6 - teams["b"]):
                callers.add("b", 100 if step % 5 == 0 else 10)
            callers.simulation.step()
        return callers.tokens()["b"], sum(key[0] == "a" for key in callers.simulation.finished)

    (beside_narrow, _), (beside_wide, num_wide) = run(1), run(16)
    assert beside_wide > 0.7 * beside_narrow and num_wide >= 3


def test_preemption_takes_from_the_team_that_was_served_most_though_it_came_first():
    callers = Callers(num_blocks=24)
    for _ in range(4):
        callers.add("a", 40, priority=-1000)
    callers.keep_open(4)
    callers.add("b", 40)
    callers.keep_open(3)
    while callers.running()["b"]:
        callers.simulation.step()
    assert callers.simulation.core.counts["preemptions"] >= 2
    assert "b4" in callers.simulation.finished


def test_the_operator_can_put_a_team_first_and_change_that_while_requests_wait():
    callers = Callers(Team("a"), Team("b", priority=1), max_num_seqs=1)
    for team in "bbbaaa":
        callers.add(team, 3)
    while len(callers.simulation.cached_tokens) < 2:
        callers.simulation.step()
    callers.simulation.core.queue.follow(Team("b", priority=-1))
    callers.simulation.run_to_end()
    assert "".join(key[0] for key in callers.simulation.finished) == "aabbba"


def test_a_full_queue_sheds_from_the_team_that_holds_most_of_it():
    simulation = Simulation(max_queue=4)
    priorities = {"a": 5, "b": -1000, "c": 1000}
    keys = ["a1", "b1", "b2", "b3", "b4", "a2", "c1", "c2", "b5"]
    shed = [
        simulation.add(k, [1], max_tokens=1, team=k[0], priority=priorities[k[0]]) for k in keys
    ]
    assert shed == [None] * 4 + ["b4", "b3", "a2", "c2", "b5"]


def test_a_call_of_many_prompts_sheds_from_several_teams():
    core = Scheduler(max_queue=9)
    for key in ["a1", "a2", "a3", "a4", "a5", "b1", "b2", "b3", "b4", "c1", "c2", "c3"]:
        core.add(key, [1], Params(1, team=key[0]), [0])
    assert sorted(core.shed(["c1", "c2", "c3"])) == ["a4", "a5", "b4"]
