"""What a model is told of tools, where its template knows none."""

import json

import pytest

from tests.support.chat_models import grpc_chat

PLACE = {
    "$ref": "#/$defs/Place",
    "$defs": {"Place": {"properties": {"zone": {}, "città": {}}, "required": ["città"]}},
}
TOOLS = [
    {"name": "find", "description": "Find a place", "parameters": PLACE},
    {"name": "now"},
    {"name": "odd", "parameters": {"properties": 1, "required": "a"}},
]


@pytest.mark.parametrize(
    ("options", "find", "now"),
    [
        (
            {},
            '[{"name": "find", "arguments": {"città": ...}}]',
            '[{"name": "now", "arguments": {}}]',
        ),
        (
            {"tool_call_parser": "qwen3_xml"},
            "\n<function=find>\n<parameter=città>\n...\n</parameter>\n</function>\n",
            "\n<function=now>\n</function>\n",
        ),
    ],
)
def test_a_required_call_is_shown_each_tools_whole_schema_and_a_form(frontend, options, find, now):
    served = frontend("plain", **options)
    chat = grpc_chat(tools=TOOLS, tool_choice={"mode": "MODE_REQUIRED"})
    text = served.model.tokenizer.vocabulary.text_of(served.prompt_ids(chat=chat))
    assert (
        f"You can use these tools:\n{json.dumps(PLACE, ensure_ascii=False)}\n"
        f"Find a place: <tool_call>{find}</tool_call>\n\nnow: <tool_call>{now}</tool_call>\n\n"
        '{"properties": 1, "required": "a"}\nodd: <tool_call>'
    ) in text


def test_a_tool_that_requires_nothing_is_not_shown_as_an_empty_call(frontend):
    served, tool = frontend("plain"), {"name": "news", "parameters": {"properties": {"topic": {}}}}
    ids = served.prompt_ids(chat=grpc_chat(tools=[tool], tool_choice={"function": "news"}))
    assert '"arguments": {"topic": ...}' in served.model.tokenizer.vocabulary.text_of(ids)
