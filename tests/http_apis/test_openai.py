import asyncio
import json
from contextlib import closing

import openai
import pytest

from octavo_common import wire
from octavo_scheduler.frontend.http.openai import bodies
from tests.support.openai_api import as_shown, connect, events
from tests.support.servers import chat, random_prompt, scheduler, wait_until

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "one two"}]
SEEDED = {"temperature": 0.9, "seed": 7, "max_tokens": 24, "n": 2}


@pytest.fixture(scope="module")
def client(tiny):
    with connect(tiny) as connected:
        yield connected


def texts(replies):
    found = {}
    for choice in (choice for reply in replies for choice in reply.choices):
        said = getattr(choice, "message", None) or getattr(choice, "delta", None)
        found[choice.index] = found.get(choice.index, "") + (said.content if said else choice.text)
    return [found[index] for index in range(len(found))]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("as_chat", [False, True])
def test_both_of_openais_clients_get_the_text_that_grpc_gets(tiny, client, as_chat, stream):
    ours = {"prompt": None, "chat": chat("one two")} if as_chat else {"prompt": "one two"}
    expected = [choice.text for choice in tiny.generate(**ours, ignore_eos=False, **SEEDED).choices]
    assert len(set(expected)) == 2
    model = client.models.list().data[0].id

    def create(caller):
        if as_chat:
            return caller.chat.completions.create(
                model=model, messages=MESSAGES, stream=stream, **SEEDED
            )
        return caller.completions.create(model=model, prompt="one two", stream=stream, **SEEDED)

    async def asynchronously():
        async with connect(tiny, openai.AsyncOpenAI) as caller:
            reply = await create(caller)
            return [chunk async for chunk in reply] if stream else [reply]

    assert texts(create(client) if stream else [create(client)]) == expected
    assert texts(asyncio.run(asynchronously())) == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompts", [["one", "two three"], [[5, 6], [7]]])
def test_a_list_of_prompts_numbers_its_choices_end_to_end(tiny, client, prompts, stream):
    expected = [
        c.text for p in prompts for c in tiny.generate(p, ignore_eos=False, **SEEDED).choices
    ]
    reply = client.completions.create(model="", prompt=prompts, stream=stream, **SEEDED)
    assert texts(reply if stream else [reply]) == expected


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(tiny, client, max_tokens):
    prompt = random_prompt(20)
    ours = tiny.generate(prompt, max_tokens=max_tokens, prompt_logprobs=True, logprobs=True)
    (choice,) = client.completions.create(
        model="", prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    ).choices
    entries = [*ours.prompt_logprobs, *ours.choices[0].logprobs]
    assert choice.logprobs.token_logprobs == [None, *(entry.logprob for entry in entries[1:])]
    assert choice.logprobs.tokens == list(map(as_shown, entries))
    assert choice.text.endswith(ours.choices[0].text)


def test_offsets_point_into_the_echoed_text(smollm):
    with connect(smollm) as caller:
        (choice,) = caller.completions.create(
            model="", prompt="Café au lait is", echo=True, logprobs=0, max_tokens=5, temperature=0
        ).choices
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text.startswith(token, offset)


def test_chat_logprobs_and_cached_tokens(tiny, client):
    content = "green five " * 30
    ours = tiny.choice(None, chat=chat(content), logprobs=True, top_logprobs=3, max_tokens=4)
    reply = client.chat.completions.create(
        model="",
        messages=[{"role": "user", "content": content}],
        temperature=0,
        max_tokens=4,
        logprobs=True,
        top_logprobs=3,
    )
    got = [[top.logprob for top in e.top_logprobs] for e in reply.choices[0].logprobs.content]
    assert got == [[top.logprob for top in entry.top] for entry in ours.logprobs]
    usage = reply.usage
    assert usage.prompt_tokens_details.cached_tokens == (usage.prompt_tokens - 1) // 16 * 16 > 0
    assert (usage.total_tokens, reply.choices[0].finish_reason) == (
        usage.prompt_tokens + 4,
        "length",
    )


@pytest.mark.parametrize(
    ("path", "kind", "needed"),
    [
        (COMPLETE, bodies.CompletionBody, {"prompt": "one"}),
        (CHAT, bodies.ChatBody, {"messages": MESSAGES}),
    ],
)
def test_null_is_accepted_in_every_optional_field(tiny, path, kind, needed):
    nulls = dict.fromkeys([*kind.model_fields, "tools", "functions", "audio"])
    status, _, text = tiny.post(
        path, nulls | needed | {"max_completion_tokens": 2, "ignore_eos": True}
    )
    assert (status, json.loads(text)["usage"]["completion_tokens"]) == (200, 2)


def test_text_parts_and_both_forms_of_stop(client):
    def answer(content, **more):
        messages = [{"role": "user", "content": content}]
        reply = client.chat.completions.create(
            model="", messages=messages, temperature=0, max_tokens=20, **more
        )
        return reply.choices[0].message.content

    whole = answer("one")
    assert answer([{"type": "text", "text": "one"}]) == whole
    stop = whole[6:9]
    assert answer("one", stop=stop) == answer("one", stop=[stop]) == whole[: whole.index(stop)]


def test_usage_comes_in_one_last_chunk(tiny):
    body = {"messages": MESSAGES, "stream": True, "stream_options": {"include_usage": True}}
    _, headers, text = tiny.post(CHAT, body | SEEDED | {"ignore_eos": True})
    *chunks, last, done = events(text)
    assert headers.get_content_type() == "text/event-stream" and done == "[DONE]"
    assert all(json.loads(chunk)["usage"] is None for chunk in chunks)
    assert json.loads(last)["choices"] == []
    assert json.loads(last)["usage"]["completion_tokens"] == 48


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"functions": [{"name": "f"}]}, "functions", "UNKNOWN_FIELD"),
        ({"tools": [{"type": "function", "function": {"name": ""}}]}, "tools", "INVALID_FIELD"),
        ({"tool_choice": "required"}, "tool_choice", "INVALID_FIELD"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type", "INVALID_FIELD"),
        ({"reasoning_effort": "lots"}, "reasoning_effort", "INVALID_FIELD"),
        ({"guided_json": {"uniqueItems": True}}, "guided_json", "INVALID_FIELD"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex", "INVALID_FIELD"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex", "INVALID_FIELD"),
        ({"documents": [{"text": "a"}]}, "documents", "INVALID_FIELD"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content",
            "INVALID_FIELD",
        ),
        ({"messages": [{"role": "user"}]}, "messages", "INVALID_FIELD"),
        ({"messages": [{"role": "function", "content": "1"}]}, "messages", "INVALID_FIELD"),
        ({"temperature": -1}, "temperature", "INVALID_FIELD"),
        ({"max_completion_tokens": 5000}, "max_completion_tokens", "CONTEXT_LENGTH_EXCEEDED"),
    ],
)
def test_a_refusal_names_the_field_as_the_caller_did(client, fields, param, code, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(
            model="", messages=MESSAGES, stream=stream, extra_body=fields
        )
    assert (caught.value.param, caught.value.code) == (param, code)


@pytest.mark.parametrize(
    ("path", "body", "status", "code"),
    [
        (COMPLETE, {"prompt": "one", "suffix": "two"}, 400, "INVALID_FIELD"),
        (COMPLETE, {"prompt": "one", "best_of": 3}, 400, "INVALID_FIELD"),
        (COMPLETE, {"prompt": ["one", ""], "model": "other"}, 404, "MODEL_NOT_FOUND"),
        (COMPLETE, b"{", 400, "INVALID_FIELD"),
        (COMPLETE, b'{"prompt": "\\ud800"}', 400, "INVALID_FIELD"),
        (COMPLETE, b'{"prompt": "one", "temperature": NaN}', 400, "INVALID_FIELD"),
        pytest.param(COMPLETE, b" " * (9 << 20), 413, "MESSAGE_TOO_LARGE", id="9 MiB"),
        ("/v1/embeddings", {}, 404, "UNKNOWN_ROUTE"),
    ],
)
def test_errors_have_openais_shape(tiny, path, body, status, code):
    got, _, text = tiny.post(path, body)
    error = json.loads(text)["error"]
    assert (got, error["code"], set(error)) == (status, code, {"message", "type", "param", "code"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_every_prompt(bare, worker, stream):
    body = {"prompt": [[5, 6], [7, 8]], "max_tokens": 500, "stream": stream}
    with closing(bare.begin_post(COMPLETE, body)):
        wait_until(lambda: bare.stats().num_running == 2)
        worker.answer(5)
    wait_until(bare.is_idle)


def test_a_failure_in_mid_stream_is_an_error_event(bare, worker):
    with closing(bare.begin_post(COMPLETE, {"prompt": [5], "stream": True})) as connection:
        worker.say([260, wire.NO_TOKEN])
        first, last = map(json.loads, events(connection.getresponse().read().decode()))
    assert first["choices"][0]["text"] == "one"
    assert last["error"]["code"] == "NON_FINITE_LOGITS"


def test_a_full_queue_and_no_workers(tiny_llama):
    with (
        scheduler(tiny_llama, max_queue=1, worker_wait=2) as server,
        closing(server.begin_post(COMPLETE, {"prompt": [5], "stream": True})) as first,
    ):
        wait_until(lambda: server.stats().num_waiting)
        status, headers, _ = server.post(COMPLETE, {"prompt": [5]})
        assert (status, headers["Retry-After"]) == (429, "1")
        assert server.post(COMPLETE, {"prompt": [[5], [6]]})[0] == 400  # it could never fit
        assert first.getresponse().status == 503


def test_the_stream_helper_gets_each_logprob_once(tiny, client):
    asked = {"model": "", "messages": MESSAGES, "logprobs": True, **SEEDED}
    with client.chat.completions.stream(**asked) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    whole = client.chat.completions.create(**asked)
    assert [c.logprobs.content for c in streamed.choices] == [
        c.logprobs.content for c in whole.choices
    ]
    key = whole.id.removeprefix("chatcmpl-")
    wait_until(lambda: [e for e in tiny.process.events("request ended") if e["id"] == key])
