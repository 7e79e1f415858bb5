"""Streams with token rules and requested logprobs have the same bits, whatever happens around."""

import json

import pytest

from tests.support import oracle
from tests.support.chat_models import RECORD, grpc_chat
from tests.support.servers import random_prompt, request, scheduler, wait_until
from tests.support.streams import finish, start

CROWD = [request(random_prompt(20, i), max_tokens=40) for i in range(8)]


@pytest.fixture(scope="module")
def requests(chat_model):
    """Their few tokens make them repeat themselves, so that n-gram drafts are accepted."""
    ids = oracle.tokenizer_json(chat_model("qwen")).get_vocab()
    opened = {"template_kwargs": {"open": True}}
    thinks = {"chat": grpc_chat(tools=[], **opened), "thinking_token_budget": 25}
    kinds = [
        thinks,
        thinks | {"constraint": {"json_schema": json.dumps(RECORD)}, "ignore_eos": False},
        {"chat": grpc_chat(tools=[]), "bad_words": ["xxxx", "zx z", "q"], "n": 2},
        {"chat": grpc_chat(tools=[]), "bad_words": ["z"], "presence_penalty": 1},
        thinks | {"bad_words": ["xxz"], "n": 2, "include_reasoning": False},
    ]
    common = {"temperature": 1, "max_tokens": 120, "logprobs": True, "logprob_token_ids": [7, 300]}
    common["logit_bias"] = {ids["x"]: 30, ids["z"]: 28, ids["</think>"]: -100}
    return [request(None, seed=seed, **common | kinds[seed % 5]) for seed in range(10)]


@pytest.fixture(scope="module")
def alone(agent, requests):
    return [finish(start(agent, [each]))[0] for each in requests]


def test_in_a_crowd(agent, requests, alone):
    assert finish(start(agent, requests + CROWD))[: len(requests)] == alone


@pytest.mark.slow
@pytest.mark.parametrize("speculation", ["ngram", "draft"])
def test_with_drafts_when_preempted_and_through_a_sigkill(chat_model, requests, alone, speculation):
    model = chat_model("qwen")
    options = {
        "speculation": speculation,
        "max_num_batched_tokens": 48,
        "num_speculative_tokens": 4,
    }
    options |= {"draft_model": model} if speculation == "draft" else {}
    with scheduler(model, **options) as server:
        streams = start(server, requests)
        with server.worker(num_blocks=24) as victim:
            stream, messages = streams[0]
            messages.append(next(stream))
            victim.popen.kill()
            assert wait_until(lambda: server.stats().num_migrations)
        with server.worker(num_blocks=24):
            assert finish(streams) == alone
            again = server.together(requests)
            assert [reply.choices[0].logprobs for reply in again] == [a.logprobs for a, _ in alone]
            assert again[0].usage.accepted_draft_tokens and again[3].usage.accepted_draft_tokens
            assert server.stats().num_preemptions > 0 and server.is_idle()
