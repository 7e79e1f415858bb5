"""Lines in OpenAI's Batch format, whose records hold what the HTTP routes would reply."""

import json
import subprocess
import sys

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.support.batches import generate, read, write
from tests.support.chat_models import NOW, TOOLS
from tests.support.servers import octavo

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
TYPES = {CHAT: ChatCompletion, TEXT: Completion, RESPONSES: Response}
HELLO = [{"role": "user", "content": "What time is it in Perú?"}]
DIRECT = {"chat_template_kwargs": {"enable_thinking": False}}
SCHEMA = {"type": "json_schema", "name": "n", "schema": {"enum": ["é", "b"]}}
FUNCTIONS = [{"type": "function", **NOW}]
SHORT = {"max_tokens": 9}
ANSWERED = [
    (CHAT, {"messages": HELLO, "n": 2, "stop": ["e"], **SHORT}),
    (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 2, **SHORT, **DIRECT}),
    (CHAT, {"messages": HELLO, "tools": TOOLS[1:], "tool_choice": TOOLS[1], **DIRECT}),
    (CHAT, {"messages": HELLO, "prompt_logprobs": 1, "return_token_ids": True, **SHORT}),
    (TEXT, {"prompt": "one é"}),
    (TEXT, {"prompt": ["one"], "logprobs": 2, "skip_special_tokens": False}),
    (TEXT, {"prompt": [1, 50, 60], "echo": True}),
    (TEXT, {"prompt": "one two three", "echo": True, "truncate_prompt_tokens": 2}),
    (TEXT, {"prompt": "one", "use_beam_search": True, "n": 2, "max_tokens": 3}),
    (RESPONSES, {"input": "Hi", "instructions": "Be brief.", "max_output_tokens": 9}),
    (RESPONSES, {"input": HELLO, "top_logprobs": 2, "text": {"format": SCHEMA}, **DIRECT}),
    (RESPONSES, {"input": "Hi", "tools": FUNCTIONS, "tool_choice": "required", **DIRECT}),
]
REFUSED = [
    (CHAT, {"messages": HELLO, "max_completion_tokens": 10**6}),
    (CHAT, {"messages": [{"role": "user", "contnet": "Hi"}]}),
    (CHAT, {"messages": HELLO, "system": "Be brief."}),
    (TEXT, {"prompt": "one", "model": "gpt-4o"}),
    (RESPONSES, {"input": "Hi", "top_p": 9}),
    (RESPONSES, {"input": "Hi", "previous_response_id": "resp_1"}),
]
# What differs from call to call.
PASSING = {"id", "created", "created_at", "cached_tokens", "draft_tokens", "accepted_draft_tokens"}


def line(url, body, name="a"):
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def lasting(value):
    if isinstance(value, dict):
        return {name: lasting(each) for name, each in value.items() if name not in PASSING}
    return list(map(lasting, value)) if isinstance(value, list) else value


def over_http(server, url, body):
    status, _, text = server.post(url, body | {"seed": 3})
    return status, lasting(json.loads(text))


def in_record(record):
    return record["response"]["status_code"], lasting(record["response"]["body"])


@pytest.fixture(scope="module")
def folder(agent, tmp_path_factory):
    folder = tmp_path_factory.mktemp("batch")
    lines = [line(*case, f"r{index}") for index, case in enumerate(ANSWERED + REFUSED)]
    write(folder / "in.jsonl", lines)
    done = generate(agent, folder, "--seed=3")
    assert f"{len(REFUSED)} of {len(lines)} lines failed" in done.stderr.decode()
    return folder


@pytest.mark.parametrize("index", range(len(ANSWERED)))
def test_an_answer_is_the_routes_own_and_of_openais_type(agent, folder, index):
    record, (url, body) = read(folder / "out.jsonl")[index], ANSWERED[index]
    assert (record["id"], record["custom_id"], record["error"]) == (f"r{index}", f"r{index}", None)
    assert in_record(record) == over_http(agent, url, body)
    typed = TYPES[url].model_validate(record["response"]["body"])
    assert typed.id.endswith(record["response"]["request_id"])
    assert record["choices"][0]["text"] == record["text"]


@pytest.mark.parametrize("index", range(len(REFUSED)))
def test_a_refusal_is_the_routes_own(agent, folder, index):
    record = read(folder / "out.jsonl")[len(ANSWERED) + index]
    status, body = over_http(agent, *REFUSED[index])
    assert in_record(record) == (status, body) and status in (400, 404)
    assert record["error"]["message"] == body["error"]["message"]
    assert record["custom_id"] == f"r{len(ANSWERED) + index}"


def test_a_rerun_keeps_the_answers_and_completes_any_that_lack_a_response(agent, folder, tmp_path):
    records = read(folder / "out.jsonl")
    added = {"custom_id", "response", "error", "weights"}
    bare = [{name: each[name] for name in each if name not in added} for each in records]
    write(tmp_path / "in.jsonl", read(folder / "in.jsonl"))
    write(tmp_path / "out.jsonl", records[:1] + bare[1 : len(ANSWERED)])
    assert f"has {len(ANSWERED)} of".encode() in generate(agent, tmp_path, "--seed=3").stderr
    again = read(tmp_path / "out.jsonl")
    assert again[0] == records[0]
    assert list(map(in_record, again)) == list(map(in_record, records))


def test_an_echoed_prompt_is_scored_as_over_http(tiny):
    """This model's tokenizer puts a BOS and a space before a text."""
    prompts = ["one é two", [1, 50, 60]]
    bodies = [{"prompt": each, "echo": True, "logprobs": 1, "max_tokens": 2} for each in prompts]
    text = "\n".join(json.dumps(line(TEXT, body)) for body in bodies)
    done = octavo(
        "generate", "--input=-", "--seed=3", "--address", tiny.address, stdin=text.encode()
    )
    records = map(json.loads, done.stdout.splitlines())
    assert list(map(in_record, records)) == [over_http(tiny, TEXT, body) for body in bodies]


def test_hidden_reasoning_is_not_in_a_bodys_logprobs(agent, tmp_path):
    (think,) = json.loads(agent.post("/tokenize", {"prompt": "<think>"})[2])["tokens"][-1:]
    body = {"messages": HELLO, "logit_bias": {think: 100}, "include_reasoning": False, **SHORT}
    write(tmp_path / "in.jsonl", [line(CHAT, body := body | {"logprobs": True})])
    generate(agent, tmp_path, "--seed=3")
    (record,) = read(tmp_path / "out.jsonl")
    assert in_record(record) == over_http(agent, CHAT, body)
    assert record["response"]["body"]["choices"][0]["logprobs"] is None


def test_the_flags_are_a_bodys_defaults_and_a_line_may_be_loosely_written(tiny, tmp_path):
    lines = [
        line(RESPONSES, {"input": "one", "ignore_eos": "true", "stream": True, "top_p": ""}),
        {"custom_id": "b", "body": {"input": "one", "ignore_eos": True, "max_output_tokens": "2"}},
        line(
            "/chat/completions", {"messages": HELLO, "ignore_eos": 1, "max_completion_tokens": 4.0}
        ),
        line("/v1/embeddings", {"input": "one"}),
        line(CHAT, "{}"),
    ]
    write(tmp_path / "in.jsonl", lines)
    generate(tiny, tmp_path, "--max-tokens=3")
    records = read(tmp_path / "out.jsonl")
    assert [record["usage"]["completion_tokens"] for record in records[:3]] == [3, 2, 4]
    assert [r["response"]["body"]["error"]["param"] for r in records[3:]] == ["url", "body"]


def test_the_writers_bring_no_slow_import_to_a_batch():
    code = "import sys, octavo.commands.batches.run; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "transformers"}.isdisjoint(modules)
