"""Checks a chat's messages, tools and variables, and gives them the shapes templates take."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from typing import Any

from google.protobuf.json_format import MessageToDict

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import RequestError, invalid
from octavo_scheduler.frontend.calls.tool import TOOL_NAME, Tool
from octavo_scheduler.frontend.validation import checks
from octavo_scheduler.json_values import Json

MAX_TOOLS = 512
DEFAULT_SYSTEM = "You are a helpful assistant."


@dataclass(frozen=True)
class Conversation:
    """A chat that has passed validation."""

    messages: list[Json]
    tools: list[Tool]  # those that the model is shown
    callable_tools: list[Tool]
    must_call: bool
    may_call_several: bool
    documents: list[Any] | None
    variables: Json
    add_generation_prompt: bool
    continue_final_message: bool
    constraint: str = ""  # the kind of any constraint on the answer's text
    schema: Json | None = None  # the constraint's JSON Schema, if it has one
    now: datetime = field(default_factory=datetime.now)  # for a template that prints the date


def conversation_of(chat: pb.Chat, constraint: pb.Constraint) -> Conversation:
    checks.at_most("chat.messages", chat.messages, checks.MAX_MESSAGES, "messages")
    count = sum(1 + len(message.tool_calls) for message in chat.messages)
    checks.at_most("chat.messages", range(count), checks.MAX_MESSAGES, "messages and calls")
    if not chat.messages:
        raise invalid("chat.messages", "is empty")
    if not all(message.role for message in chat.messages):
        raise invalid("chat.messages", "each message needs a role")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise invalid("chat.continue_final_message", "cannot be used with add_generation_prompt")
    tools = _tools(chat)
    is_named = chat.tool_choice.HasField("function")
    must_call = is_named or chat.tool_choice.mode == pb.ToolChoice.MODE_REQUIRED
    if chat.tool_choice.mode not in pb.ToolChoice.Mode.values():
        raise invalid("chat.tool_choice", f"has the unknown mode {chat.tool_choice.mode}")
    if chat.tool_choice.mode == pb.ToolChoice.MODE_NONE:
        tools = []
    callable_tools = [t for t in tools if not is_named or t.name == chat.tool_choice.function]
    if must_call and not callable_tools:
        wanted = f"the tool {chat.tool_choice.function[:200]!r}" if is_named else "a call"
        raise invalid("chat.tool_choice", f"asks for {wanted}, and tools has none such")
    documents = None
    if chat.documents_json:
        documents = checks.json_value("chat.documents_json", chat.documents_json, list)
    schema = None
    if constraint.json_schema:
        schema = checks.json_value("constraint.json_schema", constraint.json_schema, dict)
    opens_turn = chat.add_generation_prompt or not chat.HasField("add_generation_prompt")
    is_parallel = chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")
    return Conversation(
        messages=list(_results_in_order(map(_message, chat.messages))),
        tools=tools,
        callable_tools=callable_tools,
        must_call=must_call,
        may_call_several=is_parallel and not is_named,
        documents=documents or None,
        variables=_variables(chat),
        add_generation_prompt=opens_turn and not chat.continue_final_message,
        continue_final_message=chat.continue_final_message,
        constraint=constraint.WhichOneof("kind") or "",
        schema=schema,
    )


def paragraphs(texts: Iterable[str | None]) -> str:
    """Joins several texts into one message's text."""
    return "\n\n".join(filter(None, texts))


def with_system_text(messages: list[Json], text: str) -> list[Json]:
    """Appends `text` to the first system message, which is created if there is none."""
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": f"{DEFAULT_SYSTEM} {text}"}, *messages]
    first, *rest = messages
    return [first | {"content": paragraphs([first["content"], text])}, *rest]


def thinking_switches(is_on: bool) -> Json:
    """The variables by which templates turn reasoning on or off."""
    return {"enable_thinking": is_on, "thinking": is_on}


def _tools(chat: pb.Chat) -> list[Tool]:
    checks.at_most("chat.tools", chat.tools, MAX_TOOLS, "tools")
    tools: dict[str, Tool] = {}
    for tool in chat.tools:
        if not TOOL_NAME.fullmatch(tool.name):
            rule = "1 to 128 letters, digits or any of _ - . : /"
            raise invalid("chat.tools", f"the name {tool.name[:200]!r} is not {rule}")
        if tool.name in tools:
            raise invalid("chat.tools", f"two are named {tool.name}")
        function: Json = {"name": tool.name}
        if tool.HasField("description"):
            function["description"] = tool.description
        if tool.parameters:
            what = f"the parameters of {tool.name} "
            function["parameters"] = checks.json_value("chat.tools", tool.parameters, dict, what)
            if tool.strict and "object" not in str(function["parameters"].get("type", "object")):
                raise invalid("chat.tools", f"{what}must have the type object")
        definition = {"type": "function", "function": function}
        tools[tool.name] = Tool(tool.name, definition, function.get("parameters"), tool.strict)
    return list(tools.values())


def _message(message: pb.ChatMessage) -> Json:
    """An empty field is left out, since templates ask whether a message has it."""
    calls = [
        {"id": call.id, "type": "function", "function": _function(call)}
        for call in message.tool_calls
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    stated = {name: value for name, value in optional.items() if value}
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": message.content} | stated


def _results_in_order(messages: Iterable[Json]) -> Iterator[Json]:
    """Most templates write no ids, so only the order of results tells which call each answers."""
    places: dict[str, int] = {}  # each latest call's position, by its id
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        own = list(run)
        if not is_result:
            ids = [call["id"] for each in own for call in each.get("tool_calls", ())]
            places = {each: place for place, each in enumerate(ids)}
            places = places if len(places) == len(ids) else {}
        elif all(each.get("tool_call_id") in places for each in own):
            own.sort(key=lambda each: places[each["tool_call_id"]])
        yield from own


def _function(call: pb.ToolCall) -> Json:
    """Arguments that are not a JSON object stay text, so that a history can show a bad call."""
    if not call.name:
        raise invalid("chat.messages", "each tool call needs a name")
    try:
        arguments = checks.json_value("", call.arguments or "{}", dict)
    except RequestError:
        arguments = call.arguments
    return {"name": call.name, "arguments": arguments}


def _variables(chat: pb.Chat) -> Json:
    variables: Json = {}
    if effort := chat.reasoning_effort:
        variables = {"reasoning_effort": effort} | thinking_switches(effort != "none")
    try:
        variables |= _settled(MessageToDict(chat.template_kwargs))
    except ValueError as error:
        raise invalid("chat.template_kwargs", "holds a number that is not finite") from error
    if chat.template_kwargs_json:
        variables |= checks.json_value("chat.template_kwargs_json", chat.template_kwargs_json, dict)
    return variables


def _settled(value: Any) -> Any:
    """Sorts a Struct's keys and makes whole numbers integers, so that all processes agree."""
    if isinstance(value, dict):
        return {key: _settled(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_settled, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
