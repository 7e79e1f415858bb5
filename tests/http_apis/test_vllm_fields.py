"""vLLM's further fields, and what OpenAI's clients send and read, through every kind of caller."""

import json

import openai
import pytest

import octavo
from octavo.commands.batches import lines
from tests.support import oracle
from tests.support.chat_models import TOOLS
from tests.support.openai_api import connect

HELLO = [{"role": "user", "content": "one two"}]
GREEDY = {"model": "", "temperature": 0, "max_tokens": 6}
THINKS = {"chat_template_kwargs": {"open": True}, "thinking_token_budget": 3}


@pytest.fixture
def client(agent):
    with octavo.Client(agent.address) as connected:
        yield connected


def chat(server, messages=HELLO, **fields):
    stream = fields.pop("stream", False)
    completions = connect(server).chat.completions
    reply = completions.create(messages=messages, stream=stream, **GREEDY, extra_body=fields)
    return list(reply) if stream else reply


def complete(server, **fields):
    return connect(server).completions.create(prompt="one two", **GREEDY, extra_body=fields)


def prompt_ids(server, messages=HELLO, **fields):
    return chat(server, messages, return_token_ids=True, **fields).prompt_token_ids


def batch_request(line):
    return lines.request_of(line, {}, False, lambda _: None)


def test_fields_with_nothing_to_say_are_null(tiny):
    reply, (choice,) = chat(tiny), complete(tiny).choices
    message = reply.choices[0].message
    assert {message.reasoning, message.reasoning_content, message.refusal} == {None}
    assert {reply.prompt_logprobs, reply.prompt_token_ids} == {None}
    assert {choice.prompt_logprobs, choice.prompt_token_ids} == {None}
    for each in (choice, *reply.choices):
        assert {each.token_ids, each.stop_reason} == {None}
    assert chat(tiny, [*HELLO, message.model_dump(), *HELLO]).choices


def test_stop_reason(tiny, tiny_llama):
    one = oracle.tokenizer(tiny_llama).convert_tokens_to_ids("▁one")
    for ask in (chat, complete):
        assert ask(tiny, logit_bias={one: 100}, stop="e o").choices[0].stop_reason == "e o"
        assert ask(tiny, logit_bias={one: 100}, stop_token_ids=[one]).choices[0].stop_reason == one
        assert ask(tiny, logit_bias={2: 100}).choices[0].stop_reason is None
    *_, last = chat(tiny, logit_bias={one: 100}, stop="e o", stream=True)
    assert last.choices[0].stop_reason == "e o"


def test_a_budget_and_hidden_reasoning(agent, client):
    fields = THINKS | {"logprobs": True, "return_token_ids": True}
    shown, hidden = chat(agent, **fields), chat(agent, include_reasoning=False, **fields)
    (before,), (choice,) = shown.choices, hidden.choices
    assert before.message.reasoning and before.token_ids and before.logprobs
    assert {choice.message.reasoning, choice.token_ids, choice.logprobs} == {None}
    assert choice.message.content == before.message.content != ""
    assert hidden.usage.completion_tokens_details.reasoning_tokens == 4
    deltas = [
        c.choices[0].delta for c in chat(agent, include_reasoning=False, stream=True, **fields)
    ]
    assert not any(hasattr(delta, "reasoning") for delta in deltas)
    assert "".join(delta.content for delta in deltas) == choice.message.content
    reply = client.chat(HELLO, include_reasoning=False, **GREEDY, **THINKS)
    assert (reply.reasoning, reply.text) == ("", choice.message.content)


def test_bad_words(agent, client, chat_model):
    ids = oracle.tokenizer_json(chat_model("qwen")).get_vocab()
    fields = {"bad_words": ["xx"], "logit_bias": {ids["x"]: 100, ids["z"]: 50}}
    assert chat(agent, **fields).choices[0].message.content == "xzxzxz"
    assert complete(agent, **fields).choices[0].text == "xzxzxz"
    assert client.generate("one", **GREEDY, **fields).text == "xzxzxz"
    assert batch_request({"prompt": "one", **fields}).sampling.bad_words == ["xx"]
    with pytest.raises(octavo.Error, match=r"bad_words: .* must be a list of strings"):
        client.generate("one", bad_words="xx")


def test_requested_logprobs_and_tokens_as_ids(agent, client):
    fields = {"logprob_token_ids": [40, 30], "return_tokens_as_token_ids": True}
    (expected,) = client.chat(HELLO, logprobs=True, **GREEDY, **fields).choices
    reply = chat(agent, logprobs=True, top_logprobs=5, prompt_logprobs=1, **fields)
    for entry, ours in zip(reply.choices[0].logprobs.content, expected.logprobs, strict=True):
        names = [f"token_id:{each}" for each in (ours.token_id, 40, 30)]
        assert (entry.token, bytes(entry.bytes)) == (names[0], ours.bytes)
        pairs = list(zip(names, [each.logprob for each in (ours, *ours.top)], strict=True))
        assert [(each.token, each.logprob) for each in entry.top_logprobs] == pairs
    assert "token_id:" not in json.dumps(reply.prompt_logprobs)

    common = {"logprobs": 0, "echo": True, "return_token_ids": True, "skip_special_tokens": False}
    (plain,), (choice,) = (
        complete(agent, **common).choices,
        complete(agent, **common, **fields).choices,
    )
    all_ids = choice.prompt_token_ids + choice.token_ids
    assert choice.logprobs.tokens == [f"token_id:{each}" for each in all_ids]
    assert choice.logprobs.text_offset == plain.logprobs.text_offset
    assert choice.logprobs.top_logprobs[-1].keys() == {
        f"token_id:{each}" for each in (all_ids[-1], 40, 30)
    }


def test_truncation_side(agent, client):
    whole = prompt_ids(agent)
    for side, kept in (("right", whole[:4]), ("left", whole[-4:]), (None, whole[-4:])):
        fields = {"truncate_prompt_tokens": 4, "truncation_side": side}
        assert prompt_ids(agent, **fields) == kept
        assert (
            client.generate(whole, return_token_ids=True, **GREEDY, **fields).prompt_token_ids
            == kept
        )


@pytest.mark.parametrize(
    ("role", "fields", "echoed"),
    [
        ("assistant", {"continue_final_message": True}, "Well,"),
        ("assistant", {}, "Well,"),
        ("user", {"add_generation_prompt": False}, "Well,"),
        ("user", {}, ""),
    ],
)
def test_a_chats_echo(agent, client, role, fields, echoed):
    messages = [{"role": "system", "content": "Hi"}, *HELLO, {"role": role, "content": "Well,"}]
    expected = echoed + chat(agent, messages, **fields).choices[0].message.content
    reply = chat(agent, messages, echo=True, n=2, logprobs=True, **fields)
    assert [choice.message.content for choice in reply.choices] == [expected] * 2
    assert len(reply.prompt_logprobs) == reply.usage.prompt_tokens
    chunks = chat(agent, messages, echo=True, stream=True, **fields)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert client.chat(messages, echo=True, **GREEDY, **fields).text == expected


def history(message_keys=(), call_keys=()):
    call = {"id": "a", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    return [
        {"role": "user", "content": "Time?", **dict(message_keys)},
        {"role": "assistant", "content": None, "tool_calls": [call | dict(call_keys)]},
        {"role": "tool", "content": "Noon", "tool_call_id": "a", **dict(message_keys)},
    ]


def test_a_callers_own_keys_in_a_message_are_ignored(agent, client):
    own = ["id", "timestamp", "context", "content_id", "tool_name", "reasoning_details", "game"]
    messages = history(
        dict.fromkeys(own, "x") | {"metadata": {"a": 1}}, {"extra_content": {"a": 1}}
    )
    expected = prompt_ids(agent, history())
    assert prompt_ids(agent, messages) == client.tokenize(messages) == expected
    for line in ({"messages": messages}, {"custom_id": "a", "body": {"messages": messages}}):
        assert (
            batch_request(line).chat.messages
            == batch_request({"messages": history()}).chat.messages
        )


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("contnet", "did you mean content"),
        ("Content", "did you mean content"),
        ("nmae", "did you mean name"),
        ("toolCalls", "did you mean tool_calls"),
        ("tool_call", "did you mean tool_calls"),
        ("tool-call-id", "did you mean tool_call_id"),
        ("function_call", "is not supported"),
        ("parts", "is not supported"),
        ("images", "is not supported"),
    ],
)
def test_a_slip_in_a_message_is_refused(agent, client, key, words):
    messages = history({key: "x"})
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        chat(agent, messages)
    assert (caught.value.param, caught.value.code) == (f"messages.0.{key}", "UNKNOWN_FIELD")
    with pytest.raises(octavo.Error, match=f"{key} .*{words}"):
        client.chat(messages)
    assert words in str(batch_request({"messages": messages}))


def test_a_past_refusal_is_the_assistants_text(agent):
    refusal, text = ({"role": "assistant", key: "No."} for key in ("refusal", "content"))
    assert prompt_ids(agent, [*HELLO, refusal, *HELLO]) == prompt_ids(agent, [*HELLO, text, *HELLO])


def test_very_many_different_unknown_keys_are_refused(agent):
    messages = [HELLO[0] | {f"key{number}": 1} for number in range(300)]
    with pytest.raises(openai.BadRequestError, match="limit of 256 different unknown keys"):
        chat(agent, messages)


def allowing(*names, mode="auto"):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_allowed_tools_are_all_that_the_model_is_shown(agent, client):
    expected = prompt_ids(agent, tools=TOOLS[1:])
    assert prompt_ids(agent, tools=TOOLS, tool_choice=allowing("now")) == expected
    assert client.tokenize(HELLO, tools=TOOLS, tool_choice=allowing("now")) == expected
    assert prompt_ids(agent, tools=TOOLS, tool_choice=allowing()) == prompt_ids(agent)
    fields = {"tools": TOOLS, "tool_choice": allowing("now", mode="required"), "max_tokens": 80}
    fields["chat_template_kwargs"] = {"enable_thinking": False}
    assert chat(agent, **fields).choices[0].message.tool_calls[0].function.name == "now"
    assert client.chat(HELLO, temperature=0, **fields).tool_calls[0].name == "now"
    with pytest.raises(openai.BadRequestError, match="allows then, which is not among the tools"):
        chat(agent, tools=TOOLS, tool_choice=allowing("then"))
    with pytest.raises(octavo.Error, match="allows then, which is not among the tools"):
        client.chat(HELLO, tools=TOOLS, tool_choice=allowing("then"))


def test_fields_that_change_nothing_are_ignored(tiny):
    idle = {"verbosity": "low", "prompt_cache_options": {"mode": "explicit"}}
    idle["prediction"] = {"type": "content", "content": "one"}
    part = {"type": "text", "text": "one two", "prompt_cache_breakpoint": {"mode": "explicit"}}
    assert chat(tiny, [{"role": "user", "content": [part]}], **idle).choices == chat(tiny).choices
    line = {"custom_id": "a", "body": {"messages": HELLO, **idle}}
    assert batch_request(line) == batch_request({"custom_id": "a", "body": {"messages": HELLO}})
    assert batch_request(line).chat.messages
