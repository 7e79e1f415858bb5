"""vLLM's fields and routes, and what browsers and other HTTP clients send."""

import http.client
import json
import re
from contextlib import closing

import pytest

import octavo
from octavo_common.errors import FatalError
from octavo_scheduler.frontend.http import origins
from tests.support import oracle
from tests.support.checkpoints import BOS, MAX_LEN, SMOLLM
from tests.support.openai_api import events
from tests.support.servers import beam_request, chat

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
INPUTS = {COMPLETE: {"prompt": "one two"}, CHAT: {"messages": chat("one two")["messages"]}}
both_routes = pytest.mark.parametrize("path", INPUTS)


def ask(server, path, **fields):
    body = INPUTS.get(path, {}) | ({"temperature": 0, "max_tokens": 6} if path in INPUTS else {})
    status, _, text = server.post(path, body | fields)
    assert status == 200, text
    return json.loads(text)


def text_of(choice):
    return choice["message"]["content"] if "message" in choice else choice["text"]


def prompt_ids(server, path, **fields):
    reply = ask(server, path, return_token_ids=True, **fields)
    return (reply if path == CHAT else reply["choices"][0])["prompt_token_ids"]


@both_routes
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": "[xy]{2}"}, "[xy]{2}"),
        ({"guided_choice": ["red", "blue"]}, "red|blue"),
        ({"guided_json": '{"const": 1}'}, "1"),
        ({"guided_grammar": 'root ::= "a" | "b"'}, "a|b"),
        ({"structured_outputs": {"json": {"enum": [7]}}}, "7"),
        ({"structured_outputs": {"choice": ["red"], "regex": None}}, "red"),
        ({"structured_outputs": {"json_object": True}}, r"(?s)\{.*"),
        ({"response_format": {"type": "json_object"}}, r"(?s)\{.*"),
    ],
)
def test_every_spelling_of_a_constraint(tiny, path, fields, pattern):
    assert re.fullmatch(pattern, text_of(ask(tiny, path, **fields)["choices"][0]))


@both_routes
def test_disable_any_whitespace_writes_json_on_one_line(tiny, path):
    value = {"a": [1, {}]}
    outputs = {"json": {"const": value}, "disable_any_whitespace": True}
    fields = {"structured_outputs": outputs, "max_tokens": 40, "temperature": 5, "seed": 1, "n": 4}
    assert set(map(text_of, ask(tiny, path, **fields)["choices"])) == {json.dumps(value)}


def test_a_formats_descriptions_are_in_the_prompt_and_in_its_count(tiny):
    named = {"name": "a", "description": "One.", "schema": {"description": "Two."}}
    form = {"response_format": {"type": "json_schema", "json_schema": named}}
    ids = prompt_ids(tiny, CHAT, **form)
    assert ask(tiny, "/tokenize", **INPUTS[CHAT], **form)["tokens"] == ids
    assert "One. Two." in ask(tiny, "/detokenize", tokens=ids)["prompt"]


@both_routes
def test_token_ids_and_allowed_token_ids(tiny, path):
    fields = {
        "return_token_ids": True,
        "allowed_token_ids": [260, 261],
        "temperature": 9,
        "seed": 1,
    }
    fields |= {"max_tokens": 30, "logit_bias": {262: 100}}
    ids = ask(tiny, path, **fields)["choices"][0]["token_ids"]
    assert set(ids) == {260, 261}
    *chunks, _ = events(tiny.post(path, INPUTS[path] | fields | {"stream": True})[2])
    choices = [json.loads(chunk)["choices"][0] for chunk in chunks]
    assert [token for choice in choices for token in choice.get("token_ids", ())] == ids
    assert sum("prompt_token_ids" in chunk for chunk in chunks) == 1


@both_routes
def test_the_prompt_is_tokenized_truncated_and_given_special_tokens_as_asked(tiny, path):
    ids = prompt_ids(tiny, path)
    assert ask(tiny, "/tokenize", **INPUTS[path])["tokens"] == ids
    assert prompt_ids(tiny, path, truncate_prompt_tokens=2) == ids[-2:]
    assert (
        prompt_ids(tiny, path, truncate_prompt_tokens=-1, max_tokens=MAX_LEN - 1, stop=["e"])
        == ids[-1:]
    )
    other = prompt_ids(tiny, path, add_special_tokens=path == CHAT)
    assert other == ([BOS, *ids] if path == CHAT else ids[1:])


def test_a_prompt_far_over_the_context_can_be_truncated(tiny):
    assert len(prompt_ids(tiny, COMPLETE, prompt="one " * 50_000, truncate_prompt_tokens=9)) == 9


@both_routes
def test_prompt_logprobs_have_their_own_number_of_alternatives(tiny, tiny_llama, path):
    logprobs = {"logprobs": True, "top_logprobs": 1} if path == CHAT else {"logprobs": 1}
    reply = ask(tiny, path, prompt_logprobs=3, **logprobs)
    (choice,) = reply["choices"]
    first, *entries = (reply if path == CHAT else choice)["prompt_logprobs"]
    ids = prompt_ids(tiny, path)
    assert first is None
    for token, entry, row in zip(
        ids[1:], entries, oracle.logprobs(tiny_llama, ids[:1], ids[1:]), strict=True
    ):
        best = row.topk(3).indices.tolist()
        assert set(map(int, entry)) == {token, *best}
        assert [entry[str(each)]["rank"] for each in best] == [1, 2, 3]
        assert entry[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-4)
    shown = choice["logprobs"]
    tops = [e["top_logprobs"] for e in shown["content"]] if path == CHAT else shown["top_logprobs"]
    assert list(map(len, tops)) == [1] * 6


def test_beam_search_is_that_of_grpc(tiny):
    expected = tiny.api.Generate(beam_request("one two", 3, {"length_penalty": 2}, max_tokens=6))
    reply = ask(tiny, COMPLETE, use_beam_search=True, n=3, length_penalty=2, presence_penalty=0)
    assert list(map(text_of, reply["choices"])) == [choice.text for choice in expected.choices]


def test_tokens_and_text_both_ways(smollm):
    tokenizer, text = oracle.tokenizer(SMOLLM), "<|im_start|>Café 🙂"
    reply = ask(smollm, "/tokenize", prompt=text, return_token_strs=True)
    assert (reply["tokens"], reply["token_strs"]) == (
        tokenizer.encode(text),
        tokenizer.tokenize(text),
    )
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 8192)
    assert ask(smollm, "/detokenize", tokens=reply["tokens"]) == {"prompt": text}
    for path, body, param in (
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/tokenize", {}, "prompt"),
    ):
        status, _, error = smollm.post(path, body)
        assert (status, json.loads(error)["error"]["param"]) == (400, param)


def test_sentencepiece_text_starts_as_in_transformers(tiny, tiny_llama):
    tokenizer = oracle.tokenizer(tiny_llama)
    fields = {"allowed_token_ids": tokenizer.convert_tokens_to_ids(["▁one"]), "max_tokens": 2}
    assert text_of(ask(tiny, CHAT, **fields)["choices"][0]) == "one one"
    assert text_of(ask(tiny, COMPLETE, **fields)["choices"][0]) == " one one"
    ids = tokenizer.encode("green two five")
    for some in (ids, ids[1:]):
        assert ask(tiny, "/detokenize", tokens=some)["prompt"] == tokenizer.decode(some)
    (choice,) = ask(tiny, COMPLETE, prompt="green two five", echo=True, logprobs=0, max_tokens=0)[
        "choices"
    ]
    assert choice["logprobs"]["text_offset"] == [0, 0, 5, 9]


@pytest.mark.parametrize("as_ids", [False, True])
def test_each_offset_points_at_its_token_special_or_not(smollm, as_ids):
    text = "<|im_start|>user\nCafé?<|im_end|>\n<|im_start|>assistant\n"
    prompt = oracle.tokenizer(SMOLLM).encode(text) if as_ids else text
    (choice,) = ask(smollm, COMPLETE, prompt=prompt, echo=True, logprobs=0, max_tokens=3)["choices"]
    assert choice["text"].startswith(text)
    for token, offset in zip(
        choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True
    ):
        assert choice["text"].startswith(token, offset)


def test_alternatives_that_are_spelled_alike_stay_apart(tiny):
    shown = ask(tiny, COMPLETE, logprobs=20, max_tokens=40)["choices"][0]["logprobs"]
    assert {len(top) for top in shown["top_logprobs"]} == {20}
    assert any(key.startswith("bytes:\\x") for key in shown["top_logprobs"][0])
    for token, logprob, top in zip(
        shown["tokens"], shown["token_logprobs"], shown["top_logprobs"], strict=True
    ):
        assert top[token] == logprob


def test_fields_that_change_nothing_are_accepted(tiny):
    part = {"type": "text", "text": "one two", "cache_control": {"type": "ephemeral"}}
    fields = {
        "messages": [{"role": "user", "content": [part], "name": "ada"}],
        "modalities": ["text"],
        "prompt_cache_retention": "24h",
        "best_of": 1,
        "use_beam_search": False,
        "length_penalty": 1.0,
        "skip_special_tokens": True,
        "spaces_between_special_tokens": True,
        "include_stop_str_in_output": False,
        "add_generation_prompt": True,
        "continue_final_message": False,
        "add_special_tokens": False,
        "echo": False,
        "bad_words": [],
    }
    assert ask(tiny, CHAT, **fields)["choices"] == ask(tiny, CHAT)["choices"]


def test_all_that_is_unsupported_is_named_in_one_error(tiny):
    fields = {"functions": [{}], "modalities": ["audio"], "best_of": 2, "suffix": "a"}
    status, _, text = tiny.post(CHAT, INPUTS[CHAT] | fields)
    error = json.loads(text)["error"]
    assert (status, error["code"]) == (400, "UNKNOWN_FIELD")
    assert all(f"{name}: is not supported" in error["message"] for name in fields)


@pytest.mark.parametrize(
    ("prompt", "max_tokens"), [([5] * 2000, 1), ([5], 2000), ("one " * 50_000, 1)], ids=range(3)
)
def test_a_prompt_over_the_context_has_the_words_that_libraries_look_for(tiny, prompt, max_tokens):
    error = json.loads(tiny.post(COMPLETE, {"prompt": prompt, "max_tokens": max_tokens})[2])[
        "error"
    ]
    assert f"This model's maximum context length is {MAX_LEN} tokens" in error["message"]
    assert "context_length_exceeded" in error["message"]
    assert error["code"] == "CONTEXT_LENGTH_EXCEEDED"
    with octavo.Client(tiny.address) as client, pytest.raises(octavo.Error) as caught:
        client.generate(prompt, max_tokens=max_tokens)
    assert caught.value.metadata["max_model_len"] == str(MAX_LEN)
    assert isinstance(prompt, str) or caught.value.metadata["prompt_tokens"] == str(len(prompt))


def send(server, method, headers):
    with closing(http.client.HTTPConnection(server.http_address, timeout=60)) as connection:
        body = json.dumps({"prompt": "one", "max_tokens": 1}) if method == "POST" else None
        connection.request(method, COMPLETE, body, headers)
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()


def test_an_offer_to_upgrade_to_http2_is_served_as_http1(tiny):
    headers = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAMAAABk",
    }
    status, _, body = send(tiny, "POST", headers)
    assert (status, json.loads(body)["usage"]["completion_tokens"]) == (200, 1)


def test_allowed_origins_decides_preflights_and_plain_posts(tiny, agent):
    ask_first = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    for method, more in (("OPTIONS", ask_first), ("POST", {"Content-Type": "text/plain"})):
        status, headers, _ = send(agent, method, {"Origin": "https://app.example"} | more)
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, "https://app.example")
        for server, origin in (
            (agent, "https://b.example"),
            (agent, "null"),
            (tiny, "https://app.example"),
        ):
            status, headers, body = send(server, method, {"Origin": origin} | more)
            assert (status, json.loads(body)["error"]["code"]) == (403, "ORIGIN_NOT_ALLOWED")
            assert "Access-Control-Allow-Origin" not in headers
    assert send(tiny, "POST", {"Origin": f"http://{tiny.http_address}"})[0] == 200


@pytest.mark.parametrize(
    "values",
    [['["https://a.example","http://[::1]:3000"]'], ["HTTPS://A.example:443/, http://[::1]:3000"]],
)
def test_origins_as_people_and_vllm_write_them(values):
    assert origins._parsed(values) == ["https://a.example", "http://[::1]:3000"]
    with pytest.raises(FatalError, match="--allowed-origins"):
        origins._parsed(["a.example"])
