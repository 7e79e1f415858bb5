"""Any mix of requests, cancels, steps and lost workers gives each request its own answer."""

import random
from collections import Counter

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

from octavo_common import wire
from octavo_common.positions import PositionPolicy
from octavo_scheduler.core.limits import Speculation
from octavo_scheduler.core.request.draft import Draft
from octavo_scheduler.core.speculation.drafter import Drafter
from octavo_scheduler.params import Adapter, LogitBias, SamplingParams
from tests.support.simulation import Simulation
from tests.support.toy_model import GRAMMAR, RULES, VOCAB_SIZE, expected_sample

SAMPLINGS = [
    SamplingParams(),
    SamplingParams(seed=1, presence_penalty=0.5),
    SamplingParams(seed=2, logit_bias=LogitBias.pack({3: 1.5})),
]

ADAPTERS = [None, *(Adapter(name, (name.encode(),) * size) for size, name in enumerate("abc", 1))]
# Each has its KV groups' windows, its LongRoPE threshold, and the adapters that requests may have.
MODELS = {
    "plain": ((0,), 0, [None]),
    "windowed": ((4,), 0, [None]),
    "mixed": ((0, 2, 5, 5), 0, [None]),
    "long rope and adapters": ((0,), 6, ADAPTERS),
    "all at once": ((0, 3), 9, ADAPTERS),
    "hybrid": ((0,), 0, [None]),
    "hybrid, and all at once": ((0, 3), 9, ADAPTERS),
}
STATE_BLOCKS = {"hybrid": 3, "hybrid, and all at once": 1}

STEP_SECONDS = ((1, 1.0), (8, 1.1), (16, 2.5))
SPECULATIONS = {
    "off": Speculation(),
    "ngram": Speculation("ngram", 3),
    "random": Speculation("ngram", step_seconds=STEP_SECONDS),
    "draft": Speculation("draft", 4, draft_max_len=30),
    "adaptive draft": Speculation("draft", 0, STEP_SECONDS, ((1, 0.01),), draft_max_len=99),
}


class RandomlyWrong(Drafter):
    """Knows each answer, and gets one token in four wrong."""

    def __init__(self):
        self.rng = random.Random(0)

    def propose(self, sequence, depth):
        request = sequence.request
        answer = expected_sample(request.prompt.tolist(), request.params, sequence.choice)
        right = answer[sequence.length - len(request.prompt) :] + [0] * depth
        tokens = [
            token if token >= 0 and self.rng.random() < 0.75 else self.rng.randrange(VOCAB_SIZE)
            for token in right[: self.rng.randint(1, depth)]
        ]
        return Draft(tokens, [0.75] * len(tokens))


class Core(RuleBasedStateMachine):
    def __init__(self, steps_in_flight, totals, speculation="off", model="plain"):
        super().__init__()
        self.windows, self.switch_len, self.adapters = MODELS[model]
        self.state_blocks = STATE_BLOCKS.get(model, 0)
        self.speculation = speculation
        self.simulation = Simulation(max_queue=10, priority_aging=5)
        self.steps_in_flight, self.totals = steps_in_flight, totals

    @initialize(
        block_size=st.integers(1, 4),
        num_blocks=st.integers(6, 14) | st.just(30),
        num_swap_blocks=st.sampled_from([20, 4, 0]),
        max_num_seqs=st.sampled_from([12, 6, 3]),
        max_num_batched_tokens=st.sampled_from([12, 5, 2, 1]),
        prefix_caching=st.sampled_from([True, True, False]),
        waiting_served_ratio=st.sampled_from([0, 0, 1.5]),
        workers=st.sampled_from(["a", "a", "ab"]),
        stop_delay=st.integers(0, 8),
    )
    def start(self, workers, stop_delay, **limits):
        self.simulation.stop_delay = stop_delay
        self.simulation.mask_delay = stop_delay % 3
        self.simulation.link_delay = stop_delay // 3
        self.limits = limits | {"steps_in_flight": self.steps_in_flight, "max_waiting_steps": 3}
        self.limits |= {"windows": self.windows, "max_loras": 2}
        for name in ("num_blocks", "num_swap_blocks"):
            self.limits[name] *= len(self.windows)
            self.limits[name] += 3 * self.state_blocks * bool(self.limits[name])
        lag = 1 if self.speculation == "off" else 3
        self.limits |= {"state_blocks": self.state_blocks, "max_state_lag": lag}
        for name in workers:
            self.add_worker(name)

    def add_worker(self, name, **limits):
        speculation = SPECULATIONS[self.speculation]
        self.simulation.add_worker(name, speculation=speculation, **self.limits, **limits)
        if self.speculation == "random":
            self.simulation.core.workers[name].speculator.drafter = RandomlyWrong()

    @rule(
        # Few different tokens, so that prefixes are often shared.
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=16),
        width=st.integers(1, 3),
        is_beam=st.sampled_from([False, False, True]),
        shorter_by=st.sampled_from([0, 0, 3, 99]),
        stop_after=st.sampled_from([None, None, 1, 3]),
        stop_ids=st.frozensets(st.integers(0, VOCAB_SIZE - 1), max_size=1),
        prompt_logprobs=st.booleans(),
        priority=st.integers(-1, 1),
        sampling=st.sampled_from(SAMPLINGS),
        min_tokens=st.sampled_from([0, 0, 3]),
        grammar=st.sampled_from([None, None, GRAMMAR]),
        logprobs=st.booleans(),
        cache_salt=st.sampled_from(["", "", "salt"]),
    )
    def arrive(self, prompt, width, is_beam, shorter_by, stop_after, **params):
        limits, count = self.simulation.workers["a"].limits, len(self.simulation.requests)
        longest = 40 if any(self.windows) else 1000
        while (room := min(longest, limits.max_len(width, len(prompt))) - len(prompt)) < 1:
            prompt = prompt[:-1]
        params["positions"] = PositionPolicy(self.switch_len)
        params["adapter"] = random.Random(count + sum(prompt)).choice(self.adapters)
        params["team"] = "xyz"[(count + len(prompt)) % (1 + self.simulation.stop_delay % 3)]
        least = 0 if params["prompt_logprobs"] and not is_beam else 1
        params |= {"max_tokens": max(least, room - shorter_by), "n": width}
        if is_beam:
            params |= {"sampling": SamplingParams(0), "min_tokens": 0, "grammar": None}
        else:
            params["rules"] = random.Random(hash((count, *prompt))).choice([None] * 12 + RULES)
            self.simulation.stop_after[f"r{count}", 0] = stop_after
        self.simulation.add(f"r{count}", prompt, count, width if is_beam else None, **params)

    @rule(seed=st.integers(0, 1000))
    def burst(self, seed):
        """Short prompts with long answers, which start together and then run out of blocks."""
        rng = random.Random(seed)
        for _ in range(3):
            prompt = rng.choices([0, 1], k=rng.randint(1, 5))
            width, is_beam = rng.choice([(1, False), (1, False), (2, False), (2, True)])
            params = {"prompt_logprobs": rng.random() < 0.2, "sampling": rng.choice(SAMPLINGS)}
            if rng.random() < 0.25:
                params |= {"grammar": GRAMMAR, "logprobs": rng.random() < 0.5}
            self.arrive(prompt, width, is_beam, 0, rng.choice([None, 2, 5]), **params)

    @precondition(lambda self: self.simulation.core.requests)
    @rule(data=st.data())
    def cancel(self, data):
        self.simulation.cancel(data.draw(st.sampled_from(list(self.simulation.core.requests))))

    @rule(seed=st.integers(0, 1000))
    def break_streams(self, seed):
        rng = random.Random(seed)
        for key in list(self.simulation.core.requests):
            self.totals["resumes"] += rng.random() < 0.5 and self.simulation.resume(key, rng)

    @rule()
    def plan(self):
        self.simulation.plan()

    @rule(count=st.integers(1, 6))
    def step(self, count):
        for _ in range(count):
            self.simulation.step()
            self.simulation.check_blocks()

    @rule(crashed=st.booleans(), fingerprint=st.sampled_from(["", "other"]))
    def replace_worker(self, crashed, fingerprint):
        self.totals["skips"] += self.simulation.workers["a"].num_skipped
        self.totals.update(self.simulation.workers["a"].counts)
        self.simulation.remove_worker("a", crashed)
        self.add_worker("a", fingerprint=fingerprint)

    @invariant()
    def blocks_are_accounted_for(self):
        self.simulation.check_blocks()

    def teardown(self):
        self.simulation.run_to_end()
        self.totals.update(self.simulation.core.counts)
        self.totals["hits"] += sum(map(bool, self.simulation.cached_tokens.values()))
        self.totals["failures"] += sum(wire.NO_TOKEN in o for o in self.simulation.outputs.values())
        self.totals["copies"] += sum(w.num_copies for w in self.simulation.workers.values())
        for (key, _), count in self.simulation.num_speculated.items():
            params = self.simulation.requests[key][1]
            self.totals["speculated under a mask"] += count * bool(params.grammar)
            self.totals["speculated with a penalty"] += count * params.sampling.has_penalty
            self.totals["speculated under rules"] += count * bool(params.rules)


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_core(steps_in_flight):
    totals = Counter()
    run_state_machine_as_test(
        lambda: Core(steps_in_flight, totals),
        settings=settings(max_examples=120, stateful_step_count=30),
    )
    # Hypothesis draws on the source's constants, so its examples shift. These runs do not.
    for seed in range(60):
        scripted_run(seed, steps_in_flight, totals)
    for kind in (
        "preemptions",
        "swaps",
        "migrations",
        "hits",
        "copies",
        "failures",
        "resumes",
        "skips",
    ):
        assert totals[kind] > 20, f"the runs hardly met {kind}"


@pytest.mark.parametrize("speculation", [name for name in SPECULATIONS if name != "off"])
def test_no_draft_changes_an_answer_leaks_a_block_or_publishes_a_rejected_token(speculation):
    totals = Counter()
    run_state_machine_as_test(
        lambda: Core(2, totals, speculation),
        settings=settings(max_examples=30, stateful_step_count=30),
    )
    for seed in range(90):
        scripted_run(seed, 2 - seed % 4 // 3, totals, speculation)
    assert totals["draft_tokens"] > totals["accepted_tokens"] + 100 > 120
    kinds = ["preemptions", "swaps", "migrations", "hits", "copies", "failures"]
    if speculation != "ngram":  # the toy model seldom repeats itself
        kinds += ["speculated under a mask", "speculated with a penalty", "speculated under rules"]
    for kind in kinds:
        assert totals[kind] > 20, f"the runs hardly met {kind}"


@pytest.mark.parametrize(
    ("model", "speculation"),
    [
        ("windowed", "random"),
        ("mixed", "off"),
        ("mixed", "draft"),
        ("long rope and adapters", "off"),
        ("all at once", "random"),
        ("hybrid", "off"),
        ("hybrid", "random"),
        ("hybrid", "draft"),
        ("hybrid, and all at once", "off"),
    ],
)
def test_windows_recurrent_states_long_rope_and_adapters(model, speculation):
    totals = Counter()
    run_state_machine_as_test(
        lambda: Core(2, totals, speculation, model),
        settings=settings(max_examples=25, stateful_step_count=30),
    )
    for seed in range(180 if model == "hybrid, and all at once" else 90):  # there hits are rare
        scripted_run(seed, 2 - seed % 4 // 3, totals, speculation, model)
    kinds = ["preemptions", "swaps", "migrations", "hits", "copies", "resumes"]
    kinds += ["accepted_tokens"] * (speculation != "off") + ["adapter_loads"] * any(
        MODELS[model][2]
    )
    kinds += ["replays", "resamples", "snapshots"] * (model in STATE_BLOCKS)
    for kind in kinds:
        assert totals[kind] > 10, f"the runs hardly met {kind}"


def scripted_run(seed, steps_in_flight, totals, speculation="off", model="plain"):
    machine = Core(steps_in_flight, totals, speculation, model)
    limits = {"block_size": 2, "num_blocks": 10 + seed % 3 * 10, "max_num_seqs": 12}
    budget = 12 if seed % 2 else 3
    machine.start("a", seed % 9, num_swap_blocks=20, max_num_batched_tokens=budget, **limits)
    for turn in range(3):
        machine.burst(3 * seed + turn)
        machine.step(6)
        if (seed + turn) % 3 == 0:
            machine.break_streams(seed)
            machine.step(2)
        machine.replace_worker(crashed=False, fingerprint="")
    machine.teardown()
