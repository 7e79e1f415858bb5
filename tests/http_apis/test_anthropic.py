"""/v1/messages, through the `anthropic` package."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from octavo_common import wire
from tests.support.chat_models import NOW, TOOLS, WEATHER
from tests.support.servers import scheduler

ASK = [{"role": "user", "content": "Weather?"}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
OWN_TOOLS = [
    {"name": "get_weather", "description": WEATHER["description"]}
    | {"input_schema": WEATHER["parameters"]},
    NOW | {"input_schema": {"type": "object"}},
]


def connect(server, **options):
    options = {"api_key": "none", "max_retries": 0, "timeout": 60} | options
    return anthropic.Anthropic(base_url=f"http://{server.http_address}", **options)


def call_of(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def greedy(**fields):
    return {"model": "", "max_tokens": 60, "extra_body": {"temperature": 0}} | fields


class Person(pydantic.BaseModel):
    name: str
    age: int


def test_a_real_model_runs_a_tool_loop(smollm):
    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """The weather in a city"""
        return "Foggy, 17 degrees"

    messages = [{"role": "user", "content": "What is the weather in Lima?"}]
    with connect(smollm) as client:
        asked = greedy(messages=messages, tools=[get_weather], tool_choice={"type": "any"})
        runner = client.beta.messages.tool_runner(**asked, max_iterations=3)
        first = next(runner)
        runner.set_messages_params(lambda own: own | {"tool_choice": {"type": "none"}})
        last = runner.until_done()
    assert (first.stop_reason, first.content[0].input) == ("tool_use", {"city": "Lima"})
    assert last.stop_reason == "end_turn" and "17" in last.content[0].text


def test_a_real_model_streams_stops_continues_and_fills_a_schema(smollm):
    question = [{"role": "user", "content": "Count from 1 to 9, with commas."}]
    asked = greedy(system=[{"type": "text", "text": "Be brief."}], messages=question)
    with connect(smollm) as client:
        whole = client.messages.create(**asked)
        with client.messages.stream(**asked) as stream:
            assert "".join(stream.text_stream) == whole.content[0].text
            usage = stream.get_final_message().usage
        count = client.messages.count_tokens(model="", system="Be brief.", messages=question)
        assert usage.input_tokens + usage.cache_read_input_tokens == count.input_tokens
        assert usage.cache_read_input_tokens == (count.input_tokens - 1) // 16 * 16

        prefilled = [*question, {"role": "assistant", "content": "1, 2, 3,"}]
        cut = client.messages.create(**greedy(messages=prefilled, stop_sequences=["6"]))
        assert (cut.content[0].text, cut.stop_reason, cut.stop_sequence) == (
            " 4, 5, ",
            "stop_sequence",
            "6",
        )
        fact = [{"role": "user", "content": "Ada is 36 years old. Give her name and age as JSON."}]
        parsed = client.messages.parse(**greedy(messages=fact), output_format=Person)
        assert parsed.parsed_output == Person(name="Ada", age=36)


@pytest.mark.parametrize("eager", [False, True])
def test_thinking_text_and_calls_whole_and_streamed(scripted, eager):
    said = "<think>\nAsk twice.\n</think>\n\nOne moment.\n"
    said += call_of("get_weather", '{"city": "Oslo"}') + call_of("now", "{}")
    tools = [tool | {"eager_input_streaming": eager} for tool in OWN_TOOLS]
    asked = greedy(messages=ASK, tools=tools, thinking=THINKING, max_tokens=300)
    with connect(scripted) as client:
        with scripted.says(said):
            whole = client.messages.create(**asked)
        with scripted.says(said), client.messages.stream(**asked) as stream:
            streamed = stream.get_final_message()
        with scripted.says(said):
            events = list(client.messages.create(**asked, stream=True))
    Message.model_validate(whole.to_dict())
    for event in events:
        pydantic.TypeAdapter(RawMessageStreamEvent).validate_python(event.to_dict())
    assert [e.type for e in events[:2] + events[-3:]] == [
        *("message_start", "content_block_start"),
        *("content_block_stop", "message_delta", "message_stop"),
    ]
    for message in (whole, streamed):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text) == ("Ask twice.", "One moment.")
        assert [(c.name, c.input) for c in calls] == [
            ("get_weather", {"city": "Oslo"}),
            ("now", {}),
        ]
        assert message.stop_reason == "tool_use" and thinking.signature
        assert 2 < message.usage.output_tokens_details.thinking_tokens < 15


def test_thinking_is_left_out_unless_it_is_asked_for_and_comes_back_though_omitted(scripted):
    said = "<think>Secret plan.</think>" + call_of("now", "{}")
    asked = greedy(tools=OWN_TOOLS, max_tokens=200, thinking=THINKING | {"display": "omitted"})
    with connect(scripted) as client:
        with scripted.says("Sunny.") as heard:
            client.messages.create(**greedy(messages=ASK))
        assert heard.text().endswith("<think>\n\n</think>\n\n")
        with scripted.says(said), client.messages.stream(messages=ASK, **asked) as stream:
            thinking, call = stream.get_final_message().content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Noon"}
        history = [
            *ASK,
            {"role": "assistant", "content": [thinking, call]},
            *user(result)["messages"],
        ]
        with scripted.says("Noon.") as heard:
            client.messages.create(messages=history, **asked)
    assert thinking.thinking == "" and "<think>Secret plan.</think>" in heard.text()


def test_arguments_that_are_not_json_still_make_an_object(scripted):
    asked = greedy(messages=ASK, tools=OWN_TOOLS, max_tokens=200)
    with (
        connect(scripted) as client,
        scripted.says(call_of("now", "{'a': 1}")),
        client.messages.stream(**asked) as stream,
    ):
        (block,) = stream.get_final_message().content
    assert block.input == {"INVALID_JSON": "{'a': 1}"}


def test_a_history_is_the_prompt_that_a_chat_would_have(scripted):
    text = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    document = {"type": "text", "media_type": "text/plain", "data": "Long ago."}
    use = {"type": "tool_use", "name": "get_weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "content": [{"type": "text", "text": "Rain"}]}
    body = {
        "system": [{"type": "text", "text": "x-anthropic-billing-header: cch=1"}, text],
        "tools": [OWN_TOOLS[0], {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "adaptive"},
        "messages": [
            *ASK,
            {"role": "user", "content": [{"type": "document", "title": "A", "source": document}]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Ask."}]},
            {"role": "assistant", "content": [text, use | {"id": "a"}, use | {"id": "b"}]},
            {
                "role": "user",
                "content": [
                    result | {"tool_use_id": "a"},
                    {"type": "tool_result", "tool_use_id": "b", "content": "No", "is_error": True},
                    text,
                ],
            },
        ],
    }
    function = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    calls = [{"id": each, "function": function} for each in "ab"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?\n\nA\n\nLong ago."},
        {"role": "assistant", "content": "Be brief.", "reasoning": "Ask.", "tool_calls": calls},
        {"role": "tool", "content": "Rain", "tool_call_id": "a"},
        {"role": "tool", "content": "Error: No", "tool_call_id": "b"},
        {"role": "user", "content": "Be brief."},
    ]
    as_chat = json.loads(scripted.post("/tokenize", {"messages": messages, "tools": TOOLS[:1]})[2])
    with connect(scripted) as client:
        assert client.beta.messages.count_tokens(model="", **body).input_tokens == as_chat["count"]


def test_max_tokens_may_pass_the_context_and_a_prompt_may_not(tiny):
    with connect(tiny) as client:
        asked = greedy(messages=ASK, extra_body={"ignore_eos": True})
        assert client.messages.create(**asked | {"max_tokens": 3}).stop_reason == "max_tokens"
        long = {"messages": [{"role": "user", "content": "§" * 480}], "max_tokens": 32000}
        assert client.messages.create(**asked | long).stop_reason == "model_context_window_exceeded"
        with pytest.raises(
            anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 1024"
        ):
            client.messages.create(**asked | {"messages": [{"role": "user", "content": "§" * 600}]})


def test_a_stream_that_fails_raises(scripted):
    with connect(scripted) as client, scripted.says("one two", end=wire.NO_TOKEN):
        stream = client.messages.create(**greedy(messages=ASK), stream=True)
        with pytest.raises(anthropic.APIStatusError, match="not finite"):
            list(stream)


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": []}, "messages: is empty"),
        ({"messages": ASK * 20_001}, "at most 20000"),
        ({"messages": [{"role": "human", "content": "a"}]}, "messages.0.role"),
        (user({"type": "image", "source": {}}), "messages.0.content.0: its type is not supported"),
        (
            user({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]}),
            "tool_result.content.0: its type is not supported",
        ),
        (user({"type": "image", "source": {}}), "Images are not supported"),
        (user({"type": "tool_result"}), "tool_use_id: Field required"),
        (user({"type": "tool_result", "tool_use_id": "a", "contnet": "b"}), "did you mean content"),
        (user({"type": "tool_use", "id": "a", "name": "b", "input": {}}), "the assistant's"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0: its type"),
        ({"tools": [{"name": "a"}]}, "input_schema"),
        ({"tool_choice": {"type": "tool", "name": "a"}}, "tool_choice: asks for the tool 'a'"),
        ({"tool_choice": {"type": "some"}}, "tool_choice.type"),
        ({"stop_sequences": [""]}, "stop_sequences: holds an empty string"),
        ({"mcp_servers": [{}]}, "mcp_servers: is not supported"),
        ({"output_format": {"type": "json_schema", "schema": {"type": 5}}}, "output_config.format"),
    ],
)
def test_bad_input_is_refused_by_name_in_anthropics_shape(tiny, fields, words):
    status, _, text = tiny.post("/v1/messages", {"messages": ASK, "max_tokens": 1} | fields)
    body = json.loads(text)
    assert (status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert words in body["error"]["message"]


def test_a_key_comes_in_either_header_and_other_refusals_have_their_types(tiny_llama):
    def refusal(server, path="/v1/messages/count_tokens", model="", **keys):
        with connect(server, **keys) as client:
            try:
                client.post(path, body={"model": model, "messages": ASK}, cast_to=object)
            except anthropic.APIStatusError as error:
                return error.status_code, error.body["error"]["type"]
        return None

    with scheduler(tiny_llama, api_key="secret") as server:
        assert not refusal(server, api_key="secret")
        assert not refusal(server, api_key=None, auth_token="secret")
        assert refusal(server, api_key="other") == (401, "authentication_error")
        assert refusal(server, model="a", api_key="secret") == (404, "not_found_error")
        assert refusal(server, "/v1/messages/batches") == (404, "not_found_error")


def test_text_after_a_call_is_a_block_of_its_own_whole_or_streamed(scripted):
    said = f"One.{call_of('now', '{}')}Two.{call_of('now', '{}')}"
    asked = greedy(messages=ASK, tools=OWN_TOOLS, max_tokens=300)
    with connect(scripted) as client:
        with scripted.says(said):
            whole = client.messages.create(**asked)
        with scripted.says(said), client.messages.stream(**asked) as stream:
            streamed = stream.get_final_message()
    for message in (whole, streamed):
        texts = [getattr(block, "text", None) for block in message.content]
        assert texts == ["One.", None, "Two.", None]


def test_only_the_line_of_a_billing_header_is_left_out(tiny):
    with connect(tiny) as client:
        counts = [
            client.messages.count_tokens(model="", messages=ASK, system=system).input_tokens
            for system in ("x-anthropic-billing-header: cch=1\nBe brief.", "Be brief.")
        ]
        (model,) = client.models.list().data
    assert counts[0] == counts[1] and model.display_name == model.id and model.created_at.year
