"""The same bits under any load, on the real model, in both kinds of arithmetic."""

from contextlib import nullcontext

import pytest

from tests.support.checkpoints import SMOLLM
from tests.support.servers import beam_request, random_prompt, request, serve

STYLES = [
    {},
    {"temperature": 0.9, "top_p": 0.9},
    {"temperature": 1.2, "top_k": 40, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"temperature": 0.7, "min_p": 0.05, "logit_bias": {282: 3.0}, "presence_penalty": 1.0},
]
SHARED = random_prompt(18, seed="shared", vocab_size=40_000)


def prompt(index):
    own = random_prompt(3 + 13 * index % 37, seed=index, vocab_size=40_000)
    return own if index % 3 else SHARED + own


REQUESTS = [
    beam_request(prompt(30), 3, max_tokens=12, logprobs=True),
    *(
        request(
            prompt(i), max_tokens=20, seed=i, logprobs=True, top_logprobs=i % 5, **STYLES[i % 4]
        )
        for i in range(30)
    ),
    request(prompt(31), max_tokens=20, n=3, seed=0, temperature=1, prompt_logprobs=True),
]


def answers(replies):
    return [(list(reply.choices), list(reply.prompt_logprobs)) for reply in replies]


def salted(message, salt):
    copy = type(message)(cache_salt=salt)
    copy.MergeFrom(message)
    return copy


@pytest.fixture(scope="module", params=["default", pytest.param("other", marks=pytest.mark.slow)])
def arithmetic(request, smollm):
    """The options for this machine's default arithmetic, or for the other."""
    if request.param == "default":
        return {}
    is_float32 = "compute float32" in smollm.process.await_event("back end chosen")["numerics"]
    return {"compute_dtype": "bfloat16" if is_float32 else "float32"}


@pytest.fixture(scope="module")
def roomy(arithmetic, smollm):
    with serve(SMOLLM, **arithmetic) if arithmetic else nullcontext(smollm) as server:
        yield server


@pytest.fixture(scope="module")
def alone(roomy):
    """Each by itself, and with nothing in the cache that it could use."""
    return answers(roomy.api.Generate(salted(each, str(i))) for i, each in enumerate(REQUESTS))


def test_among_31_others_with_the_cache_cold_and_warm(roomy, alone):
    cold, warm = roomy.together(REQUESTS), roomy.together(REQUESTS)
    assert answers(cold) == answers(warm) == alone
    hits = [sum(reply.usage.cached_tokens for reply in replies) for replies in (cold, warm)]
    assert hits[0] == 10 * 16 < hits[1]  # eleven share a block, and it is computed once


@pytest.mark.slow
def test_with_other_chunks_threads_blocks_and_depth_and_no_cache(arithmetic, alone):
    options = {"max_num_batched_tokens": 7, "threads": 3, "block_size": 5, "steps_in_flight": 1}
    with serve(SMOLLM, enable_prefix_caching=False, **options, **arithmetic) as server:
        replies = server.together(REQUESTS)
    assert answers(replies) == alone
    assert not any(reply.usage.cached_tokens for reply in replies)


@pytest.mark.parametrize("mode", ["recompute", "swap"])
@pytest.mark.slow
def test_when_preempted(arithmetic, alone, mode):
    with serve(SMOLLM, num_blocks=24, preemption_mode=mode, **arithmetic) as server:
        assert answers(server.together(REQUESTS)) == alone
        stats = server.stats()
        assert stats.num_preemptions > 0
        assert (stats.num_swaps > 0) == (mode == "swap")
        assert server.is_idle()
