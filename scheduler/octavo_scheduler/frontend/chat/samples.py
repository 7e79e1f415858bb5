"""Sample conversations, which show at start what a template does with each kind of message."""

from dataclasses import replace

from octavo_scheduler.frontend.calls.tool import Tool
from octavo_scheduler.frontend.chat.conversation import Conversation
from octavo_scheduler.json_values import Json

NAME = "probe"
DESCRIPTION = "probe_description"
KEY = "probe_key"
VALUE = "probe_value"
THOUGHT = "probe_thought"
_SCHEMA = {"type": "object", "properties": {KEY: {"type": "string", "description": "Any."}}}
_FUNCTION = {"name": NAME, "description": DESCRIPTION, "parameters": _SCHEMA}
TOOL = Tool(NAME, {"type": "function", "function": _FUNCTION}, _SCHEMA, strict=False)
_BARE_TOOL = Tool(NAME, {"type": "function", "function": {"name": NAME}}, None, strict=False)
_REFERRING = {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": _SCHEMA}}
_NESTED_TOOL = TOOL._replace(
    definition={"type": "function", "function": _FUNCTION | {"parameters": _REFERRING}}
)

_PLAIN = Conversation([], [], [], False, True, None, {}, True, False)
_ROLES = {"S": "system", "U": "user", "A": "assistant", "E": "assistant"}


def conversation(shape: str, **variables: object) -> Conversation:
    """Each letter of `shape` is a message. S, U and A are those of the system, user and assistant.

    E is an empty answer. C is a call and its result, T the same with text before the call, R with
    reasoning too, and P two calls in parallel. A + offers the tool, a - only its name, and a *
    one whose schema has a `$ref`.
    """
    messages: list[Json] = []
    for letter in shape.rstrip("+-*"):
        if letter in _ROLES:
            messages.append({"role": _ROLES[letter], "content": "Hello" * (letter != "E")})
            continue
        ids = [f"{len(messages)}{index:08}"[:9] for index in range(1 + (letter == "P"))]
        function = {"name": NAME, "arguments": {KEY: VALUE}}
        calls = [{"id": each, "type": "function", "function": function} for each in ids]
        messages.append(
            {"role": "assistant", "content": "So" * (letter in "TR"), "tool_calls": calls}
        )
        if letter == "R":
            messages[-1]["reasoning_content"] = THOUGHT
        messages += [{"role": "tool", "content": "1", "tool_call_id": each} for each in ids]
    tools = {"+": [TOOL], "-": [_BARE_TOOL], "*": [_NESTED_TOOL]}.get(shape[-1], [])
    return replace(_PLAIN, messages=messages, tools=tools, variables=variables)


_SHAPES = (
    "U SU SUAU SSU UASU USU UU UAAU UEU AU SAU S U+ SU+ UC+ SUC+ UT+ UP+ UCU+ UCAU+ UCTA+ UCS+ UC"
)
CONVERSATIONS = list(map(conversation, _SHAPES.split()))
