import asyncio
import json
import subprocess
import sys
from typing import Literal

import psutil
import pydantic
import pytest

import octavo
from tests.support.chat_models import NOW, TOOLS, WEATHER
from tests.support.servers import chat, has_exited, random_prompt, wait_until

SEEDED = {"temperature": 0.9, "seed": 7, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def client(tiny):
    with octavo.Client(tiny.address) as connected:
        yield connected


def test_importing_the_clients_loads_nothing_heavy():
    code = "import sys, octavo; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"


def test_every_way_of_asking_gets_the_same_text(tiny, client):
    async def asynchronously():
        async with octavo.AsyncClient(tiny.address) as caller:
            return [
                (await caller.generate("one", **SEEDED)).text,
                "".join([reply.text async for reply in caller.stream("one", **SEEDED)]),
                (await caller.chat("one", **SEEDED)).text,
                "".join([reply.text async for reply in caller.stream_chat("one", **SEEDED)]),
            ]

    plain, chatted = tiny.choice("one", **SEEDED), tiny.choice(None, chat=chat("one"), **SEEDED)
    expected = [plain.text] * 2 + [chatted.text] * 2
    assert asyncio.run(asynchronously()) == expected
    assert [
        client.generate(client.tokenize("one"), **SEEDED).text,
        "".join(reply.text for reply in client.stream("one", **SEEDED)),
        client.chat([{"role": "user", "content": "one"}], **SEEDED).text,
        "".join(reply.text for reply in client.stream_chat("one", **SEEDED)),
    ] == expected


def test_a_reply_holds_beams_logprobs_and_totals(client):
    reply = client.generate([5, 6], beam_width=3, n=2, max_tokens=4, logprobs=True, top_logprobs=2)
    best, second = reply.choices
    assert best.beam_score >= second.beam_score and best.finish_reason == "length"
    assert [(e.token_id, len(e.top)) for e in best.logprobs] == [(t, 2) for t in best.token_ids]
    assert reply.usage == octavo.Usage(2, 8, 0) and reply.timings.total > 0


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"temperature": -1}, "sampling.temperature"),
        ({"temprature": 1}, "temprature"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"seed": 2**70}, "seed"),
        ({"logprobs": 5}, "logprobs"),
        ({"logit_bias": {"9" * 5000: 1}}, "logit_bias"),
    ],
)
def test_a_refusal_names_its_field(client, options, field):
    with pytest.raises(octavo.Error) as caught:
        client.generate("one", **options)
    assert (caught.value.code, caught.value.field) == ("INVALID_ARGUMENT", field)


def test_a_deadline_ends_the_request(bare, worker):
    with octavo.Client(bare.address, timeout=0.3) as caller:
        with pytest.raises(octavo.Error) as caught:
            caller.generate([5])
        assert caught.value.code == "DEADLINE_EXCEEDED"
        wait_until(bare.is_idle)


def test_leaving_a_stream_cancels_it(tiny, client):
    for reply in client.stream([5], max_tokens=1000, n=32, ignore_eos=True):
        key = reply.id
        break
    ended = wait_until(lambda: [e for e in tiny.process.events("request ended") if e["id"] == key])
    assert ended[0]["outcome"] == "cancelled"


def test_llm_runs_a_private_server(tiny, tiny_llama, capsys):
    prompts = [random_prompt(length, seed=length) for length in (50, 1, 20)]
    before = set(psutil.Process().children())
    with octavo.LLM(tiny_llama, kv_cache_dtype="float32", max_queue=1, max_num_seqs=2) as llm:
        children = set(psutil.Process().children()) - before
        replies = llm.generate(prompts, **SEEDED)
        assert [r.text for r in replies] == [tiny.choice(p, **SEEDED).text for p in prompts]
        assert "3/3" in capsys.readouterr().err
        with pytest.raises(octavo.Error, match="prompt 1") as caught:
            llm.chat(["one", "two " * 2000], **SEEDED)
        assert caught.value.outcomes[0].usage.completion_tokens == 12
        next(child for child in children if "worker" in child.cmdline()).kill()
        assert llm.generate(prompts[0], **SEEDED)[0].text == replies[0].text
    assert len(children) == 2 and all(map(has_exited, children))
    with pytest.raises(octavo.Error, match="closed"):
        llm.generate("one")


def test_llm_says_why_it_cannot_start(tiny_llama):
    with pytest.raises(octavo.Error, match="--num-blocks"):
        octavo.LLM(tiny_llama, num_blocks=1, max_model_len=512)


class Pick(pydantic.BaseModel):
    colour: Literal["red", "blue"]


def test_each_kind_of_constraint_is_an_option(tiny):
    with octavo.Client(tiny.address) as client:
        for schema in (Pick, Pick.model_json_schema(), json.dumps(Pick.model_json_schema())):
            Pick.model_validate_json(client.chat("one", json_schema=schema).text)
        assert client.generate("one", choice=["red"], json_object=False).text == "red"
        assert client.generate("one", regex="a{3}").text == "aaa"
        assert client.generate("one", grammar='start: "b"').text == "b"
        assert client.generate("one", json_object=True, max_tokens=1).text == "{"
        assert client.detokenize(client.tokenize("one two", add_special_tokens=False)) == "one two"
        for options, words in (
            ({"regex": "a", "choice": ["a"]}, "together"),
            ({"choice": "red"}, "list"),
            ({"tools": [WEATHER]}, "only for a chat"),
        ):
            with pytest.raises(octavo.Error, match=words):
                client.generate("one", **options)


def test_a_call_goes_back_into_the_history_in_either_shape(agent):
    messages = [{"role": "user", "content": "Weather?"}]
    with octavo.Client(agent.address) as client:
        (thought,) = client.tokenize("</think>")
        options = {"chat_template_kwargs": {"open": True}, "logit_bias": {thought: 3}, "seed": 3}
        options |= {"tools": TOOLS, "tool_choice": "get_weather"}
        reply = client.chat(messages, **options)
        (call,) = reply.tool_calls
        parts = [
            part for chunk in client.stream_chat(messages, **options) for part in chunk.tool_calls
        ]
        assert "".join(part.arguments for part in parts) == call.arguments
        assert reply.reasoning and reply.usage.reasoning_tokens > 1
        assert reply.choices[0].finish_reason == "tool_calls"
        function = {"name": call.name, "arguments": call.arguments}
        theirs = {"role": "assistant", "content": None, "reasoning_content": reply.reasoning}
        theirs["tool_calls"] = [{"id": call.id, "type": "function", "function": function}]
        ids = client.tokenize([*messages, reply.choices[0].message], tools=[WEATHER, NOW])
        assert ids == client.tokenize([*messages, theirs], tools=TOOLS)
        assert json.dumps(json.loads(call.arguments)) in client.detokenize(ids)


@pytest.mark.parametrize("value", ["hi", True, 512, {"z": 1, "a": 2.0}])
def test_a_templates_variable_arrives_as_it_was_sent(client, value):
    ids = client.tokenize(chat("one")["messages"], chat_template_kwargs={"greeting": value})
    assert client.detokenize(ids) == f"<s>user: one\n{value}assistant:"
