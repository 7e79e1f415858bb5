"""Octavo's description of tools, for a template that has none. docs/tools.md shows the text."""

import json

from octavo_scheduler.frontend.calls import parameters
from octavo_scheduler.frontend.calls.format import CallFormat
from octavo_scheduler.frontend.calls.tool import Tool
from octavo_scheduler.frontend.chat.conversation import Conversation, paragraphs
from octavo_scheduler.json_values import Json

# By the kind of constraint. If shown the schema here, SmolLM2-1.7B repeats its call.
_ANSWERS = {"": " in plain words", "json_schema": " in plain JSON", "json_object": " in plain JSON"}


def instructions(chat: Conversation, tools: list[Json], calls: CallFormat) -> str:
    """Shows fill-in forms if a call is required, and else the schemas.

    Small models choose a tool better from forms, but then seldom decide to call one.
    """
    if chat.must_call:
        listed = paragraphs(_form(tool, calls) for tool in tools)
        when = "Call the one that fits the request"
    else:
        listed = f"<tools>{json.dumps(tools, ensure_ascii=False)}</tools>"
        when = "If none of them fits the request, just answer it. If one does, call it"
    example = calls.write([("tool_name", {"argument_name": "value"})])
    return f"You can use these tools:\n{listed}\n\n{when} in this format:\n{example}"


def _form(definition: Json, calls: CallFormat) -> str:
    """A tool's schema, its description, and a call with a blank for each required argument.

    If none is required, each argument has a blank, since small models would copy an empty call.
    """
    function = definition["function"]
    tool = Tool(function["name"], definition, function.get("parameters"), strict=False)
    listed, required, _ = parameters.arguments_of(tool)
    blanks = {name: "..." for name in listed if name in required or not required}
    call = calls.write([(tool.name, blanks)])
    call = call.replace(': "..."', ": ...")  # small models would copy a blank that is a string
    schema = f"{json.dumps(tool.parameters, ensure_ascii=False)}\n" if tool.parameters else ""
    return f"{schema}{function.get('description') or tool.name}: {call}"


def result(name: str, content: str) -> str:
    return f"The result of {name} is: {content}"


def after_results(chat: Conversation) -> str:
    """Asks for the kind of answer that the request allows. Small models otherwise call again."""
    if chat.must_call:
        return ""
    return f"If that is all you need, tell me the answer{_ANSWERS.get(chat.constraint, '')}."
