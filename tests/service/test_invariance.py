"""The same bits under any load, on the real model."""

import pytest

from tests.support.checkpoints import SMOLLM
from tests.support.servers import random_prompt, request, serve

STYLES = [
    {},
    {"temperature": 0.9, "top_p": 0.9},
    {"temperature": 1.2, "top_k": 40, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"temperature": 0.7, "min_p": 0.05, "logit_bias": {282: 3.0}, "presence_penalty": 1.0},
]
REQUESTS = [
    request(
        random_prompt(3 + 13 * i % 37, seed=i, vocab_size=40_000),
        max_tokens=24,
        seed=i,
        logprobs=True,
        top_logprobs=i % 5,
        **STYLES[i % 4],
    )
    for i in range(32)
]


def choices(replies):
    return [reply.choices[0] for reply in replies]


@pytest.fixture(scope="module")
def alone(smollm):
    return choices(smollm.api.Generate(each) for each in REQUESTS)


def test_among_31_others(smollm, alone):
    assert choices(smollm.together(REQUESTS)) == alone


def test_with_other_chunks_threads_blocks_and_depth(alone):
    options = {"max_num_batched_tokens": 7, "threads": 3, "block_size": 5, "steps_in_flight": 1}
    with serve(SMOLLM, **options) as server:
        assert choices(server.together(REQUESTS)) == alone


def test_when_preempted(alone):
    with serve(SMOLLM, num_blocks=20) as server:
        assert choices(server.together(REQUESTS)) == alone
        assert server.stats().num_preemptions > 0
        assert server.is_idle()
