"""How the core drafts, and how deep. test_properties.py checks that no draft changes an answer."""

import random
from array import array

import pytest

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step
from octavo_scheduler.core.limits import Speculation
from octavo_scheduler.core.request.draft import Draft
from octavo_scheduler.core.request.state import RequestState, Sequence
from octavo_scheduler.core.speculation.depth import StepCost
from octavo_scheduler.core.speculation.drafter import Drafter
from octavo_scheduler.core.speculation.ngrams import NgramDrafter, NgramIndex
from octavo_scheduler.params import Params
from tests.support.simulation import Simulation
from tests.support.toy_model import GRAMMAR, VOCAB_SIZE, expected_sample

# As on a CPU: a few rows cost little more than one, and many cost their arithmetic.
STEP_SECONDS = ((1, 0.1), (2, 0.102), (4, 0.115), (8, 0.17), (16, 0.32))
DRAFT_SECONDS = tuple((rows, seconds / 12) for rows, seconds in STEP_SECONDS)
ADAPTIVE = Speculation("draft", 0, STEP_SECONDS, DRAFT_SECONDS, draft_max_len=9999)


def fixed(depth, draft_max_len=9999):
    return Speculation("draft", depth, draft_max_len=draft_max_len)


def simulate(speculation, accuracy=1, **limits):
    simulation = Simulation()
    limits = {"num_blocks": 2048, "max_num_seqs": 64, "max_num_batched_tokens": 256} | limits
    simulation.add_worker(speculation=speculation, **limits).draft_accuracy = accuracy
    return simulation


def depths(simulation):
    """The tokens that the draft model gave in each step."""
    chunks = (Step.FromString(step).draft_chunks for step in simulation.sent)
    return [sum(depth for *_, depth in wire.records(each, wire.DRAFT_CHUNK)) for each in chunks]


def mean(values):
    return sum(values) / len(values)


def ngram_draft(tokens, depth=4, pending=0):
    tokens = array("i", tokens)
    sequence = Sequence(RequestState("r", tokens, Params(99), [0], None, None), 0, tokens, [])
    for _ in range(pending):
        sequence.add_pending()
    return NgramDrafter().propose(sequence, depth)


def test_ngrams_copy_what_followed_the_longest_match_and_are_surer_of_a_longer_one():
    short, long = (
        ngram_draft([1, 2, 3, 4, 10, 11, 12, 9, 3, 4, 20, 21, 22, *end], 3)
        for end in ([3, 4], [1, 2, 3, 4])
    )
    assert (short.tokens, long.tokens) == ([20, 21, 22], [10, 11, 12])
    assert short.chances[0] < long.chances[0] < long.chances[1] < 1


def test_ngrams_skip_a_pending_token_continue_a_loop_and_need_a_match():
    tokens = [1, 2, 3, 4, 5, 6, 1, 2]
    known, guessed = ngram_draft([*tokens, 3]), ngram_draft(tokens, pending=1)
    assert known.tokens == guessed.tokens == [4, 5, 6, 1]
    assert guessed.chances[0] < known.chances[0]
    assert ngram_draft([7, 8, 9, 8, 9], 5).tokens == [8, 9, 8, 9, 8]
    assert not any(map(ngram_draft, ([5], [5, 5], [1, 2, 3, 2], list(range(100)))))


def test_a_copy_stays_with_its_source_past_a_later_match_and_an_edited_token():
    rng = random.Random(0)
    common, first, second = (rng.sample(range(100, 150_000), 40) for _ in range(3))
    source = [*range(6), *common, *first]
    tokens = array("i", [*source, *common, *second, 0])
    index, right = NgramIndex(tokens), []
    for position, token in enumerate(source[1:-1], 1):
        tokens.append(7 if position == 60 else token)
        found, _ = index.best_match(len(tokens))
        right.append(found == position + 1)
    assert right[5:].count(False) == 1


def test_an_index_finds_the_same_whether_its_tokens_came_at_once_or_one_by_one():
    rng = random.Random(0)
    text = rng.choices(range(150_000), k=3000)
    grown = NgramIndex(tokens := array("i"))
    for token in text:
        tokens.append(token)
        grown.best_match(len(tokens))
    num_found = 0
    for start in range(0, 2990, 30):
        tokens.extend(text[start : start + 6])
        matches = [index.best_match(len(tokens)) for index in (grown, NgramIndex(tokens))]
        num_found += matches == [(start + 6, 6)] * 2
    assert num_found > 90  # of 100; the others' slots have been taken


def test_a_step_costs_what_was_timed_and_in_proportion_beyond():
    cost = StepCost(STEP_SECONDS)
    assert list(map(cost, (0, 1, 6, 16, 64))) == pytest.approx([0, 0.1, 0.1425, 0.32, 1.28])


def test_the_depth_follows_a_sequences_acceptance():
    means = []
    for accuracy in (0.95, 0.7, 0.3):
        simulation = simulate(ADAPTIVE, accuracy)
        simulation.add("r", [1], max_tokens=200)
        simulation.run_to_end()
        means.append(mean(depths(simulation)[15:30]))
    assert means[0] > 4 > means[1] > means[2] >= 1


def test_the_depth_falls_to_none_and_comes_back():
    simulation = simulate(ADAPTIVE, 0)
    simulation.add("r", [1], max_tokens=300)
    for _ in range(100):
        simulation.step()
    assert depths(simulation)[50:].count(0) > 30
    simulation.workers["w"].draft_accuracy = 1
    simulation.run_to_end()
    assert max(depths(simulation)[100:]) >= 3


def test_each_sequence_has_a_depth_of_its_own():
    class OnlyOneRight(Drafter):
        def propose(self, sequence, depth):
            key = sequence.request.id
            right = answer[sequence.length - 1 :][:depth]
            tokens = [(token + (key == "wrong")) % VOCAB_SIZE for token in right]
            drafts[key].append(Draft(tokens, [0.7] * depth))
            return drafts[key][-1]

    answer, drafts = expected_sample([1], Params(250), 0), {"right": [], "wrong": []}
    simulation = simulate(Speculation("ngram", 0, STEP_SECONDS))
    simulation.core.workers["w"].speculator.drafter = OnlyOneRight()
    for key in drafts:
        simulation.add(key, [1], max_tokens=250)
    simulation.run_to_end()
    right, wrong = ([len(draft.tokens) for draft in each[20:30]] for each in drafts.values())
    assert mean(right) > 3 and mean(wrong) < 0.5


def test_the_depth_falls_as_the_load_rises():
    means = []
    for count in (1, 3, 6):
        simulation = simulate(ADAPTIVE, 0.7)
        for key in range(count):
            simulation.add(key, [1, key], max_tokens=100)
        simulation.run_to_end()
        means.append(mean(depths(simulation)[5:25]) / count)
    assert means[0] >= 2 > means[1] > means[2]


@pytest.mark.parametrize("speculation", [ADAPTIVE, Speculation("ngram", 0, STEP_SECONDS)])
def test_a_busy_worker_gets_the_very_steps_that_it_would_without_speculation(speculation):
    runs = [simulate(speculation), simulate(Speculation())]
    for simulation in runs:
        for key in range(32):
            simulation.add(key, [1, 2, 3] * 4 + [key], max_tokens=30)
        simulation.run_to_end()
    assert runs[0].sent == runs[1].sent


def test_the_draft_model_catches_up_in_pieces_when_the_load_has_gone():
    simulation = simulate(ADAPTIVE, max_num_batched_tokens=32)
    simulation.add("long", [1] * 50, max_tokens=200)
    for key in range(20):
        simulation.add(key, [1, key], max_tokens=30)
    while len(simulation.finished) < 10:
        simulation.step()
    assert not simulation.workers["w"].num_draft_rows
    simulation.run_to_end()
    assert simulation.num_speculated["long", 0] > 100


@pytest.mark.parametrize(("max_tokens", "stop_after"), [(6, None), (999, 3)])
def test_the_draft_model_does_not_read_a_long_prompt_for_a_short_answer(max_tokens, stop_after):
    simulation = simulate(ADAPTIVE)
    simulation.add("r", [1] * 1200, max_tokens=max_tokens)
    simulation.stop_after["r", 0] = stop_after
    simulation.run_to_end()
    assert not simulation.workers["w"].num_draft_rows


def test_the_draft_model_computes_nothing_twice_for_choices_prefix_hits_or_swaps():
    simulation = simulate(fixed(3), num_blocks=40, num_swap_blocks=40)
    worker, prompt = simulation.workers["w"], [1] * 42
    simulation.add("choices", prompt, max_tokens=9, n=3)
    simulation.run_to_end()
    assert worker.num_draft_rows < 40 + 3 * (2 + 9)
    worker.num_draft_rows = 0
    for key in range(3):
        simulation.add(key, [*prompt, key], max_tokens=60)
    simulation.run_to_end()
    assert simulation.core.counts["swaps"] and worker.num_draft_rows < 3 * (3 + 60)


@pytest.mark.parametrize("max_tokens", range(1, 8))
def test_no_draft_passes_max_tokens_or_the_draft_models_positions(max_tokens):
    simulation = simulate(fixed(8, draft_max_len=7))
    simulation.add("r", [1, 2, 3], max_tokens=max_tokens)
    simulation.run_to_end()
    for step in map(Step.FromString, simulation.sent):
        assert max(wire.ints(step.context_lens)) < 3 + max_tokens
        chunks = wire.records(step.draft_chunks, wire.DRAFT_CHUNK)
        assert all(end + depth - 1 <= 7 for _, _, end, _, depth in chunks)
    assert simulation.num_speculated["r", 0] == min(4, max(0, max_tokens - 2))


@pytest.mark.parametrize("accuracy", [0, 1])
def test_a_block_that_a_draft_filled_is_published_only_if_it_was_accepted(accuracy):
    simulation = simulate(fixed(8), accuracy)
    simulation.add("r", [1, 2], max_tokens=30)
    simulation.step()
    simulation.step()
    simulation.check_blocks()
    assert depths(simulation) == [0, 8]
    pool = simulation.pool()
    assert (len(pool.block_by_hash), pool.num_used) == ((2, 3) if accuracy else (0, 1))
    simulation.run_to_end()


@pytest.mark.parametrize("mask_delay", [0, 3])
def test_a_constrained_answer_is_drafted_while_its_mask_stays_the_same(mask_delay):
    simulation = simulate(fixed(3))
    simulation.mask_delay = mask_delay
    for key in range(12):
        simulation.add(key, [1, key, 0], max_tokens=40, grammar=GRAMMAR, logprobs=True, n=2)
    simulation.run_to_end()
    assert simulation.num_speculated.total() > 50


def test_a_constrained_answer_is_drafted_beside_an_unconstrained_one():
    simulation = simulate(fixed(3))
    simulation.add("plain", [1], max_tokens=60)
    for key in range(2):
        simulation.add(key, [1, key, 0], max_tokens=40, grammar=GRAMMAR)
    while "plain" not in simulation.finished:
        simulation.step()
    assert simulation.num_speculated[0, 0] + simulation.num_speculated[1, 0] > 0
    simulation.run_to_end()


def test_a_draft_that_waits_for_a_late_mask_holds_up_nobody_else():
    simulation = simulate(fixed(3))
    for key in range(12):
        simulation.add(key, [1, key, 0], max_tokens=40, grammar=GRAMMAR)
    while not any(depths(simulation)):
        simulation.step()
    simulation.mask_delay = 1000
    simulation.add("plain", [1], max_tokens=40)
    for _ in range(41):
        simulation.step()
    assert "plain" in simulation.finished
    assert any(each.sequences[0].draft for each in simulation.core.requests.values())
    simulation.run_to_end()


class OnlyFor(Drafter):
    """Drafts the right tokens, for some requests alone."""

    def __init__(self, *keys):
        self.keys = keys

    def propose(self, sequence, depth):
        request = sequence.request
        answer = expected_sample(request.prompt.tolist(), request.params, 0)
        tokens = answer[sequence.length - len(request.prompt) :][:depth]
        return Draft(tokens, [0.9] * len(tokens)) if request.id in self.keys else None


@pytest.mark.parametrize("num_others", [1, 7])
def test_one_drafting_request_leaves_the_others_two_steps_in_flight(num_others):
    simulation = simulate(Speculation("ngram", 3))
    simulation.core.workers["w"].speculator.drafter = OnlyFor("drafting")
    for key in ["drafting", *range(num_others)]:
        simulation.add(key, [1, 2], max_tokens=60)
    for count in range(1, 21):
        simulation.step()
        assert len(simulation.workers["w"].inbox) == 1
        assert len(simulation.outputs[0, 0]) == count
    assert len(simulation.outputs["drafting", 0]) > 36
    simulation.run_to_end()


def test_several_drafting_requests_share_their_steps_and_do_not_take_turns():
    simulation = simulate(Speculation("ngram", 3))
    drafter = simulation.core.workers["w"].speculator.drafter = OnlyFor("early")
    for key in ("early", "late"):
        simulation.add(key, [1, 2], max_tokens=90)
    simulation.step()
    drafter.keys = "early", "late"
    simulation.run_to_end()
    steps = map(Step.FromString, simulation.sent[3:20])
    assert {tuple(wire.ints(step.query_lens)) for step in steps} == {(4, 4)}
