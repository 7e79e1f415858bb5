"""Structured output, tools, reasoning and /v1/responses, through the `openai` package."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from octavo_common import wire
from tests.support.chat_models import NOW, TOOLS, WEATHER
from tests.support.openai_api import connect

ASK = [{"role": "user", "content": "Weather?"}]
OSLO = '{"city": "Oslo"}'
CALLS = [("get_weather", OSLO), ("now", "{}")]
SAID = "<think>\nAsk twice.\n</think>\n\nOne moment.\n" + "\n".join(
    f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
    for name, arguments in CALLS
)
FLAT_TOOLS = [{"type": "function", **each} for each in (WEATHER, NOW)]
FACT = [{"role": "user", "content": "Ada is 36 years old. Give her name and her age as JSON."}]


class Person(pydantic.BaseModel):
    name: str
    age: int


class Forecast(pydantic.BaseModel):
    """The weather in a city"""

    city: str


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


def test_a_real_model_fills_a_pydantic_model_by_every_helper(smollm):
    ada, greedy = Person(name="Ada", age=36), {"model": "", "temperature": 0}
    with connect(smollm) as client:
        chat = {"messages": FACT, "response_format": Person, **greedy}
        assert client.chat.completions.parse(**chat).choices[0].message.parsed == ada
        with client.chat.completions.stream(**chat) as stream:
            assert [e.parsed for e in stream if e.type == "content.done"] == [ada]
        response = {"input": FACT, "text_format": Person, **greedy}
        assert client.responses.parse(**response).output_parsed == ada
        with client.responses.stream(**response) as stream:
            assert stream.get_final_response().output_parsed == ada
        with pytest.raises(openai.LengthFinishReasonError):
            client.chat.completions.parse(**chat, max_tokens=5)


def test_a_real_model_whose_template_knows_no_tools_calls_one_and_reads_its_result(smollm):
    messages = [{"role": "user", "content": "What is the weather in Lima?"}]
    asked = {"model": "", "temperature": 0, "tools": [openai.pydantic_function_tool(Forecast)]}
    with connect(smollm) as client:
        first = client.chat.completions.parse(messages=messages, tool_choice="required", **asked)
        (call,) = first.choices[0].message.tool_calls
        assert call.function.parsed_arguments == Forecast(city="Lima")
        result = {"role": "tool", "tool_call_id": call.id, "content": "Foggy, 17 degrees"}
        messages += [first.choices[0].message, result]
        second = client.chat.completions.create(messages=messages, max_tokens=40, **asked)
    assert "17" in second.choices[0].message.content


def test_reasoning_text_and_two_calls_whole_and_streamed(scripted):
    asked = {"model": "", "messages": ASK, "tools": TOOLS, "seed": 1}
    with connect(scripted) as client:
        with scripted.says(SAID):
            whole = client.chat.completions.create(**asked)
        with (
            scripted.says(SAID),
            client.chat.completions.stream(
                **asked, stream_options={"include_usage": True}
            ) as stream,
        ):
            done = [e.name for e in stream if e.type == "tool_calls.function.arguments.done"]
            streamed = stream.get_final_completion()
    assert done == ["get_weather", "now"]
    for reply in (whole, streamed):
        (choice,) = reply.choices
        said = choice.message
        assert (said.reasoning_content, said.reasoning) == ("Ask twice.", "Ask twice.")
        assert (said.content, calls_of(said)) == ("One moment.", CALLS)
        assert choice.finish_reason == "tool_calls"
        assert 2 < reply.usage.completion_tokens_details.reasoning_tokens < 15
    ids = [[call.id for call in reply.choices[0].message.tool_calls] for reply in (whole, streamed)]
    assert ids[0] == ids[1]


def test_a_finish_reason_comes_after_the_chunk_of_a_call_that_is_cut_off(agent):
    asked = {"model": "", "messages": ASK, "tools": TOOLS, "reasoning_effort": "none", "seed": 1}
    asked["tool_choice"] = {"type": "function", "function": {"name": "get_weather"}}
    with connect(agent) as client:
        length = client.chat.completions.create(**asked).usage.completion_tokens
        chunks = client.chat.completions.create(**asked, stream=True, max_tokens=length - 6)
        *_, call, last = (chunk.choices[0] for chunk in chunks)
    assert call.delta.tool_calls and not call.finish_reason
    assert last.finish_reason == "length" and not last.delta.tool_calls


@pytest.mark.parametrize("stream", [False, True])
def test_every_choice_makes_the_named_call(agent, stream):
    asked = {"model": "", "messages": ASK, "tools": TOOLS, "reasoning_effort": "none", "n": 3}
    asked["tool_choice"] = {"type": "function", "function": {"name": "get_weather"}}
    with connect(agent) as client:
        if stream:
            with client.chat.completions.stream(**asked) as events:
                reply = events.get_final_completion()
        else:
            reply = client.chat.completions.create(**asked)
    assert len(reply.choices) == 3
    for choice in reply.choices:
        ((name, arguments),) = calls_of(choice.message)
        assert name == "get_weather" and json.loads(arguments)["city"] in ("Oslo", "Lima")
        assert not choice.message.content


def test_a_responses_events_are_openais_and_build_its_items(scripted):
    asked = {"model": "", "input": "Weather?", "tools": FLAT_TOOLS}
    with connect(scripted) as client:
        with scripted.says(SAID):
            whole = client.responses.create(**asked)
        with scripted.says(SAID):
            events = list(client.responses.create(**asked, stream=True))
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    texts = ["Ask twice.", "One moment.", OSLO, "{}"]
    deltas = [event for event in events if event.type.endswith(".delta")]
    assert ["".join(e.delta for e in deltas if e.output_index == i) for i in range(4)] == texts
    streamed = events[-1].response
    assert [e.item for e in events if e.type == "response.output_item.done"] == streamed.output
    for response in (whole, streamed):
        reasoning, _, *calls = response.output
        assert [reasoning.content[0].text, response.output_text] == texts[:2]
        assert [(call.name, call.arguments) for call in calls] == CALLS
        assert response.usage.output_tokens_details.reasoning_tokens > 2


def test_a_responses_output_is_the_history_that_a_chat_would_have(scripted):
    with connect(scripted) as client:
        with scripted.says(SAID):
            first = client.responses.create(model="", input=ASK, tools=FLAT_TOOLS)
        ids = [item.call_id for item in first.output[2:]]
        results = [{"type": "function_call_output", "call_id": i, "output": "Rain"} for i in ids]
        with scripted.says("Rain."):
            second = client.responses.create(
                model="",
                instructions="Be brief.",
                input=ASK + first.output + results,
                tools=FLAT_TOOLS,
            )
    calls = [
        {"id": i, "type": "function", "function": {"name": name, "arguments": arguments}}
        for i, (name, arguments) in zip(ids, CALLS, strict=True)
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        *ASK,
        {
            "role": "assistant",
            "content": "One moment.",
            "reasoning": "Ask twice.",
            "tool_calls": calls,
        },
        *({"role": "tool", "content": "Rain", "tool_call_id": i} for i in ids),
    ]
    as_chat = json.loads(scripted.post("/tokenize", {"messages": messages, "tools": TOOLS})[2])
    assert (second.output_text, second.usage.input_tokens) == ("Rain.", as_chat["count"])


def test_a_response_that_runs_out_of_tokens_is_incomplete_and_has_its_logprobs(tiny):
    with connect(tiny) as client:
        asked = {"model": "", "temperature": 0, "top_logprobs": 2}
        response = client.responses.create(input="one", max_output_tokens=5, **asked)
        (choice,) = client.chat.completions.create(
            messages=[{"role": "user", "content": "one"}], max_tokens=5, logprobs=True, **asked
        ).choices
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert response.output_text == choice.message.content
    entries = response.output[0].content[0].logprobs
    assert [e.to_dict() for e in entries] == [e.to_dict() for e in choice.logprobs.content]


def test_a_response_that_fails_in_mid_stream_raises(scripted):
    with connect(scripted) as client, scripted.says("one two", end=wire.NO_TOKEN):
        stream = client.responses.create(model="", input="a", stream=True)
        with pytest.raises(openai.APIError, match="not finite"):
            list(stream)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "local_shell"}]}, "tools.0"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input.0.message.content",
        ),
        (
            {
                "input": [
                    {
                        "type": "function_call_output",
                        "call_id": "a",
                        "output": [{"type": "input_image"}],
                    }
                ]
            },
            "input.0.function_call_output.output",
        ),
        ({"input": []}, "input"),
        ({"max_output_tokens": 5000}, "max_output_tokens"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text.format"),
    ],
)
def test_what_a_response_cannot_have_is_refused_by_name(tiny, fields, param):
    status, _, text = tiny.post("/v1/responses", {"input": "one"} | fields)
    assert (status, json.loads(text)["error"]["param"]) == (400, param)
