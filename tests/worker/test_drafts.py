"""A real worker verifies drafts with the bits of plain steps, and runs a draft model."""

import pytest
import torch

from tests.support import backends, checkpoints, in_process
from tests.support.in_process import params
from tests.support.servers import random_prompt

FEW = dict.fromkeys((5, 6, 7), 30)  # tokens, so that they repeat, and penalties decide among them
REQUESTS = [
    (random_prompt(20), params(60)),
    (random_prompt(3), params(60, temperature=0.8, seed=1, top_p=0.9)),
    ([5, 6], params(60, logit_bias=FEW, frequency_penalty=0.3, presence_penalty=1)),
    ([7], params(60, temperature=1, seed=2, logit_bias=FEW, repetition_penalty=1.1)),
]


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return in_process.Worker(tiny_llama).run(REQUESTS)


@pytest.mark.parametrize("depth", [1, 5])
@pytest.mark.parametrize("drafter", ["ngram", "draft"])
def test_the_same_bits_with_preemption_and_penalties(tiny_llama, expected, drafter, depth):
    speculation = {"speculation": drafter, "num_speculative_tokens": depth}
    if drafter == "draft":
        speculation |= {"draft_model": str(tiny_llama), "draft_quantization": "int4"}
    worker = in_process.Worker(tiny_llama, scheduler=speculation, num_blocks=11)
    assert worker.run(REQUESTS) == expected
    counts = worker.counts
    assert counts["preemptions"] and counts["draft_tokens"] > counts["accepted_tokens"] > 15
    assert not worker.rank.runner.block_tables and not worker.rank.runner.logit_editor.has_edits()


@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_a_model_drafts_for_itself_without_a_miss_so_its_cache_has_followed(tiny_llama, mode):
    """Through prefix hits, the copies of forked choices, and preemption."""
    scheduler = {"draft_model": str(tiny_llama), "draft_quantization": "none"}
    scheduler |= {"num_speculative_tokens": 3, "preemption_mode": mode}
    worker = in_process.Worker(tiny_llama, scheduler=scheduler, num_blocks=20)
    worker.rank.draft_runner.draft.cache.blocks.fill_(torch.nan)
    prompts = [random_prompt(35) + random_prompt(3, seed) for seed in range(4)]
    worker.run([(prompt, params(70, n=2, logit_bias={7: 1})) for prompt in prompts], budget=24)
    counts = worker.counts
    assert counts["draft_tokens"] == counts["accepted_tokens"] > 200
    assert counts["preemptions"] and bool(counts["swaps"]) == (mode == "swap")
    assert any(worker.cached_tokens)


def test_a_draft_model_of_another_family_with_fewer_positions(tmp_path):
    target = checkpoints.write_opt(tmp_path / "target")
    draft = checkpoints.write_gpt2(tmp_path / "draft", n_positions=24)
    scheduler = {"draft_model": str(draft), "num_speculative_tokens": 4}
    worker = in_process.Worker(target, scheduler=scheduler)
    assert worker.run(REQUESTS) == in_process.Worker(target).run(REQUESTS)
    assert worker.counts["draft_tokens"]


def test_a_draft_model_whose_logits_are_not_finite_fails_nothing(tiny_llama, expected):
    scheduler = {"draft_model": str(tiny_llama), "num_speculative_tokens": 2}
    worker = in_process.Worker(tiny_llama, scheduler=scheduler)
    worker.rank.draft_runner.draft.model.layers[0].mixer.settings.rotary.fill_(torch.nan)
    assert worker.run(REQUESTS) == expected
    assert worker.counts["draft_tokens"] > 100 > 10 * worker.counts["accepted_tokens"]


def test_both_caches_share_the_memory_that_is_set(tiny_llama):
    options = {"num_blocks": None, "kv_cache_size": 1 << 20}
    alone = in_process.Worker(tiny_llama, **options)
    both = in_process.Worker(tiny_llama, scheduler={"draft_model": str(tiny_llama)}, **options)
    assert alone.ready.num_blocks == 2 * both.ready.num_blocks
    assert alone.ready.fingerprint == both.ready.fingerprint
    for timed in (both.ready.step_seconds, both.ready.draft_step_seconds):
        seconds = [timed[rows] for rows in sorted(timed)]
        assert {1, 2, 4} < set(timed) and seconds == sorted(seconds) and seconds[0] > 0


@pytest.mark.parametrize(
    ("options", "asked", "method"),
    [
        ({}, "auto", "ngram"),
        ({}, "off", ""),
        ({"backend": "reference"}, "auto", ""),
        ({"backend": "reference"}, "ngram", "ngram"),
        (backends.options("triton"), "auto", ""),
        (backends.options("triton") | {"deterministic": True}, "auto", "ngram"),
    ],
)
def test_ngrams_are_the_default_on_batch_invariant_back_ends(tiny_llama, options, asked, method):
    scheduler = {"speculation": asked, "num_speculative_tokens": 1}
    worker = in_process.Worker(tiny_llama, scheduler=scheduler, enforce_eager=True, **options)
    assert worker.ready.speculation == method


@pytest.mark.slow
@pytest.mark.usefixtures("emulated_gpu")
def test_deterministic_triton_gives_the_same_bits_with_a_draft_model(tiny_llama):
    options = backends.options("triton") | {"deterministic": True}
    requests = [([5, 6], params(7, logit_bias=FEW, frequency_penalty=0.3)), ([9], params(7))]
    scheduler = {"draft_model": str(tiny_llama), "num_speculative_tokens": 2}
    worker = in_process.Worker(tiny_llama, scheduler=scheduler, **options)
    assert worker.run(requests) == in_process.Worker(tiny_llama, **options).run(requests)
    assert worker.counts["accepted_tokens"] >= 4
