"""/v1/responses with what coding agents send, through the `openai` package."""

import json

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from tests.support.chat_models import NOW, WEATHER
from tests.support.openai_api import connect

PATCH = '*** Begin Patch\n+print("é")\n*** End Patch'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
TOOLS = [
    {"type": "custom", "name": "apply_patch", "description": "Edits", "format": GRAMMAR},
    {
        "type": "namespace",
        "name": "mcp__sky",
        "description": "Of the sky",
        "tools": [{"type": "function", "defer_loading": True, **WEATHER}],
    },
    {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
    {"type": "web_search", "external_web_access": False},
]
IDLE = {"prompt_cache_options": {"mode": "explicit"}, "max_tool_calls": 3, "truncation": "auto"}
IDLE |= {"text": {"verbosity": "low"}, "include": ["web_search_call.results"]}
IDLE |= {"extra_body": {"client_metadata": {"turn": "1"}}}


def calls(*each):
    objects = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in each)
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)


def prompt_of(server, body):
    """The text that the model is given for a request."""
    with server.says("So.") as heard:
        assert server.post("/v1/responses", body)[0] == 200
    return heard.text()


def test_custom_namespaced_and_search_tools_are_called_and_their_results_come_back(scripted):
    said = calls(
        ("apply_patch", {"input": PATCH}),
        ("mcp__sky__get_weather", {"city": "Oslo"}),
        ("tool_search", {"query": "time"}),
    )
    asked = {"model": "", "input": "Go.", "tools": TOOLS} | IDLE
    with connect(scripted) as client:
        with scripted.says(said):
            whole = client.responses.create(**asked)
        with scripted.says(said):
            events = list(client.responses.create(**asked, stream=True))
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    assert [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"] == [PATCH]
    for custom, function, search in (whole.output, events[-1].response.output):
        assert (custom.type, custom.name, custom.input) == (
            "custom_tool_call",
            "apply_patch",
            PATCH,
        )
        assert (function.namespace, function.name) == ("mcp__sky", "get_weather")
        assert (search.type, search.arguments) == ("tool_search_call", {"query": "time"})

    found = [{"type": "function", **NOW}]
    results = [
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done"},
        {"type": "function_call_output", "call_id": function.call_id, "output": "Rain"},
        {"type": "tool_search_output", "call_id": search.call_id, "tools": found},
    ]
    history = [{"role": "user", "content": "Go."}, *(e.to_dict() for e in whole.output), *results]
    prompt = prompt_of(scripted, {"input": history, "tools": TOOLS[2:]})
    assert said.replace("\\u00e9", "é").replace(">\n<", "><") in prompt
    assert all(words in prompt for words in ("Done", "Rain", NOW["description"]))


def test_the_model_is_shown_the_allowed_tools_and_no_hosted_one(scripted):
    every = prompt_of(scripted, {"input": "Go.", "tools": TOOLS})
    assert all(words in every for words in ("start: /.+/", "Of the sky", "tool_search"))
    assert "web_search" not in every
    allowed = {"type": "allowed_tools", "tools": [{"type": "custom", "name": "apply_patch"}]}
    some = prompt_of(scripted, {"input": "Go.", "tools": TOOLS, "tool_choice": allowed})
    assert "apply_patch" in some and "get_weather" not in some
    allowed["tools"][0]["type"] = "custon"
    body = {"input": "Go.", "tools": TOOLS, "tool_choice": allowed}
    assert "unknown type 'custon'" in scripted.post("/v1/responses", body)[2]


def test_a_namespace_is_described_whichever_of_its_tools_is_allowed(scripted):
    functions = [{"type": "function", "name": name} for name in "ab"]
    tools = [{"type": "namespace", "name": "n", "description": "Of the sea", "tools": functions}]
    allowed = {"type": "allowed_tools", "tools": [functions[1] | {"namespace": "n"}]}
    body = {"input": "Go.", "tools": tools, "tool_choice": allowed}
    assert prompt_of(scripted, body).count("Of the sea") == 1


def test_json_can_be_kept_on_one_line(agent):
    value = {"a": [True, {}]}
    asked = {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"const": value}}}}
    asked |= {"reasoning": {"effort": "none"}, "extra_body": {"disable_any_whitespace": True}}
    with connect(agent) as client:
        assert client.responses.create(model="", input="Go.", **asked).output_text == json.dumps(
            value
        )


def test_a_custom_tools_regular_expression_is_enforced(agent):
    form = {"type": "grammar", "syntax": "regex", "definition": "[0-9]{2}|no"}
    asked = {"tools": [{"type": "custom", "name": "f", "format": form}], "input": "Go."}
    asked |= {"tool_choice": {"type": "custom", "name": "f"}, "reasoning": {"effort": "none"}}
    with connect(agent) as client:
        (call,) = client.responses.create(model="", **asked).output
    assert call.input == "no" or (len(call.input) == 2 and call.input.isdigit())


def test_a_slip_in_an_item_is_refused_and_a_key_of_the_callers_own_is_not(scripted):
    item = {"type": "reasoning", "trace_id": 7}
    history = [item, {"role": "user", "content": "Go."}]
    assert "Go." in prompt_of(scripted, {"input": history})
    item["sumary"] = [{"type": "summary_text", "text": "Hm."}]
    status, _, text = scripted.post("/v1/responses", {"input": history})
    assert status == 400 and "did you mean summary?" in text


@pytest.mark.parametrize("truncation", ["auto", "disabled"])
def test_truncation_drops_the_oldest_messages_but_not_the_instructions(scripted, truncation):
    history = [
        {"role": role, "content": f"Text {turn} " + "§" * 30}
        for turn in range(20)
        for role in ("assistant", "user")
    ]
    body = {"instructions": "Be brief.", "input": history, "truncation": truncation}
    if truncation == "disabled":
        assert scripted.post("/v1/responses", body)[0] == 400
        return
    prompt = prompt_of(scripted, body)
    turns = [turn for turn in range(20) if f"Text {turn} " in prompt]
    assert "Be brief." in prompt and turns == list(range(turns[0], 20)) and 3 < len(turns) < 8
