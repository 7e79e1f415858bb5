"""`bad_words`, `thinking_token_budget` and `logprob_token_ids`, through real servers."""

import json
from contextlib import nullcontext

import jsonschema
import pytest
import torch

from octavo_common.protos import generation_pb2 as pb
from tests.support import oracle
from tests.support.chat_models import RECORD, WEATHER, grpc_chat
from tests.support.checkpoints import SMOLLM
from tests.support.frontend import Frontend
from tests.support.servers import chat, fails, random_prompt, serve

PROMPT = random_prompt(12)
OPENED = {"template_kwargs": {"open": True}}  # the prompt ends with <think>


@pytest.fixture(scope="module")
def ids(chat_model):
    return oracle.tokenizer_json(chat_model("qwen")).get_vocab()


def test_bad_words_give_transformers_answer(smollm):
    tokenizer = oracle.tokenizer(SMOLLM)
    prompt = tokenizer.encode("The largest city in the United States is")
    words = ["New York", "the", "located", "Los Angeles"]
    forms = [tokenizer.encode(space + word) for word in words for space in ("", " ")]
    plain = smollm.choice(prompt, max_tokens=16)
    choice = smollm.choice(prompt, max_tokens=16, bad_words=words)
    assert "New York" in plain.text and "New York" not in choice.text and " New" in choice.text
    assert choice.token_ids == oracle.greedy(SMOLLM, prompt, 16, bad_words_ids=forms)


def test_a_bad_word_does_not_begin_in_the_prompt(smollm):
    assert smollm.choice("I live in New", max_tokens=1, bad_words=["New York"]).text == " York"


def test_bad_words_beside_a_bias_and_allowed_tokens(agent, ids):
    a, b = ids["x"], ids["z"]
    settings = {"temperature": 1, "n": 4, "max_tokens": 30, "logit_bias": {a: 100}}
    reply = agent.generate(PROMPT, bad_words=["xxx"], allowed_token_ids=[a, b], **settings)
    assert {choice.text for choice in reply.choices} == {"xxz" * 10}
    assert agent.choice(PROMPT, bad_words=["xx"], allowed_token_ids=[a]).text == "x" * 8
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "allowed_token_ids: are all bad words"):
        agent.generate(PROMPT, bad_words=["x"], allowed_token_ids=[a])


def test_bad_words_narrow_a_constraint_and_never_break_it(agent):
    settings = {"temperature": 1, "seed": 1, "n": 8, "max_tokens": 20, "bad_words": ["xz", "7"]}
    reply = agent.generate(PROMPT, constraint={"regex": "[xz]{8}7[678]"}, **settings)
    for choice in reply.choices:
        assert "xz" not in choice.text and choice.text[8:] in ("76", "78")


@pytest.mark.parametrize("budget", [0, 1, 9])
@pytest.mark.parametrize("is_opened", [True, False])
def test_the_end_marker_is_forced_once_the_budget_is_spent(agent, ids, budget, is_opened):
    start, end = ids["<think>"], ids["</think>"]
    settings = {"temperature": 1, "seed": 2, "n": 3, "max_tokens": 20, "logprobs": True}
    settings["chat"] = grpc_chat(tools=[], **OPENED if is_opened else {})
    settings |= {"logit_bias": {end: -100, start: 12}, "frequency_penalty": 2}
    free = agent.generate(None, **settings)
    limited = agent.generate(None, thinking_token_budget=budget, **settings)
    place = budget + (not is_opened)
    for before, choice in zip(free.choices, limited.choices, strict=True):
        assert is_opened or choice.token_ids[0] == start
        assert choice.logprobs[:place] == before.logprobs[:place]
        assert [i for i, token in enumerate(choice.token_ids) if token == end] == [place]
        assert choice.text and not before.text
    assert limited.usage.reasoning_tokens == 3 * (place + 1)


def test_a_budget_changes_nothing_where_no_reasoning_passes_it(agent, tiny, ids):
    thinks_briefly = {"chat": grpc_chat(tools=[], **OPENED), "logit_bias": {ids["</think>"]: 100}}
    for server, settings in [
        (agent, thinks_briefly),
        (agent, {"chat": grpc_chat(tools=[]), "logit_bias": {ids["<think>"]: -100}}),
        (agent, {"chat": grpc_chat(tools=[], reasoning_effort="none")}),
        (tiny, {"chat": chat("one")}),
        (tiny, {"prompt": "one"}),
    ]:
        settings = {"prompt": None, "logprobs": True} | settings
        assert server.choice(thinking_token_budget=2, **settings) == server.choice(**settings)
    endless = {"chat": grpc_chat(tools=[], **OPENED), "logit_bias": {ids["</think>"]: -100}}
    assert not agent.choice(None, thinking_token_budget=-1, **endless).text


def test_a_budget_with_a_plain_prompt_and_allowed_tokens(agent, ids):
    settings = {"thinking_token_budget": 3, "allowed_token_ids": [ids["x"]]}
    assert agent.choice("Hello<think>", **settings).text == "xxx</think>xxxx"
    assert agent.choice("<think>Hm.</think>", **settings).text == "x" * 8


@pytest.mark.parametrize("family", ["qwen", pytest.param("hermes", marks=pytest.mark.slow)])
def test_a_budget_before_a_constrained_answer_or_an_enforced_call(agent, chat_model, family):
    """The markers are tokens in the first family, and are spelled in the second."""
    vocab = oracle.tokenizer_json(chat_model(family)).get_vocab()
    bias = {vocab["x"]: 100} | ({vocab["</think>"]: -100} if family == "qwen" else {})
    settings = {"thinking_token_budget": 5, "logit_bias": bias, "ignore_eos": False}
    settings |= {"temperature": 1, "seed": 3, "max_tokens": 200}
    required = {"tool_choice": {"function": "get_weather"}, **OPENED}
    with nullcontext(agent) if family == "qwen" else serve(chat_model(family), num_blocks=256) as s:
        constraint = {"json_schema": json.dumps(RECORD)}
        answer = s.choice(
            None, chat=grpc_chat(tools=[], **OPENED), constraint=constraint, **settings
        )
        call = s.choice(
            None, chat=grpc_chat(tools=[WEATHER | {"strict": True}], **required), **settings
        )
    assert answer.reasoning == call.reasoning == "xxxxx"
    jsonschema.validate(json.loads(answer.text), RECORD)
    assert call.finish_reason == pb.FINISH_REASON_TOOL_CALLS
    jsonschema.validate(json.loads(call.tool_calls[0].arguments), WEATHER["parameters"])


def test_a_request_without_rules_is_left_as_it_is(tiny_llama):
    request = Frontend(tiny_llama).validate(chat=chat("one"), thinking_token_budget=5)
    assert request.core.params.rules is None


def test_requested_logprobs_are_transformers_and_have_the_bits_of_the_likeliest(tiny, tiny_llama):
    wanted = [299, 0, 17, *range(20, 273)]
    settings = {"temperature": 1, "seed": 1, "n": 2, "logprobs": True, "top_logprobs": 20}
    settings |= {"prompt_logprobs": True, "logit_bias": {17: -100}}
    plain = tiny.generate(PROMPT, **settings)
    reply = tiny.generate(PROMPT, logprob_token_ids=wanted, **settings)
    assert reply.prompt_logprobs == plain.prompt_logprobs
    for choice, before in zip(reply.choices, plain.choices, strict=True):
        assert choice.token_ids == before.token_ids
        expected = oracle.logprobs(tiny_llama, PROMPT, choice.token_ids)[:, wanted]
        found = torch.tensor([[each.logprob for each in entry.top] for entry in choice.logprobs])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        for entry, likeliest in zip(choice.logprobs, before.logprobs, strict=True):
            assert [each.token_id for each in entry.top] == wanted
            assert all(each in entry.top for each in likeliest.top if each.token_id in wanted)


def test_requested_logprobs_of_forced_tokens_and_of_many_choices(agent, chat_model):
    settings = {"logprobs": True, "logprob_token_ids": [9, 5, 9], "temperature": 1, "n": 70}
    reply = agent.generate(PROMPT, constraint={"regex": "[0-9]=#=[0-9]"}, **settings)
    for choice in reply.choices[::23]:
        expected = oracle.logprobs(chat_model("qwen"), PROMPT, choice.token_ids)[:, [9, 5]]
        found = torch.tensor([[each.logprob for each in entry.top] for entry in choice.logprobs])
        torch.testing.assert_close(found, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bad_words": ["a", " "]}, "bad_words: holds an empty word"),
        ({"bad_words": ["a"] * 513}, "bad_words: has 513 words"),
        ({"bad_words": ["a" * 257]}, "bad_words: has 257 characters"),
        ({"bad_words": [str(each) * 50 for each in range(99)]}, "the limit is 4096"),
        ({"thinking_token_budget": -2}, "thinking_token_budget: must be at least 0"),
        ({"thinking_token_budget": 2, "beam": {"width": 2}}, "budget: cannot be enforced"),
        ({"bad_words": ["a"], "beam": {"width": 2}}, "beam: cannot be used together"),
        ({"logprob_token_ids": [1]}, "logprob_token_ids: needs logprobs"),
        ({"logprob_token_ids": [1] * 257, "logprobs": True}, "has 257 ids"),
        ({"logprob_token_ids": [9999], "logprobs": True}, "one is 9999"),
        ({"logprob_token_ids": [1], "logprobs": True, "beam": {"width": 2}}, "with beam"),
        ({"truncation_side": "middle"}, "truncation_side: must be"),
    ],
)
def test_refusals(agent, settings, words):
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", words):
        agent.generate(PROMPT, temperature=None, **settings)
