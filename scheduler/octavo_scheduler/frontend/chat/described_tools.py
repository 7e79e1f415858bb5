"""Octavo's own words to a model whose template knows no tools. docs/tools.md shows them."""

import json

from octavo_scheduler.frontend.calls.format import CallFormat
from octavo_scheduler.frontend.chat.conversation import Conversation
from octavo_scheduler.json_values import Json

DEFAULT_SYSTEM = "You are a helpful assistant."
_INSTRUCTIONS = """\
You can use these tools:
<tools>{tools}</tools>

{when} in this format:
{example}"""
# By the kind of constraint. If shown the schema here, SmolLM2-1.7B repeats its call.
_FORMS = {"": " in plain words", "json_schema": " in plain JSON", "json_object": " in plain JSON"}


def instructions(chat: Conversation, tools: list[Json], calls: CallFormat) -> str:
    when = "If none of them fits the request, just answer it. If one does, call it"
    return _INSTRUCTIONS.format(
        tools=json.dumps(tools, ensure_ascii=False),
        when="Call the one that fits the request" if chat.must_call else when,
        example=calls.write([("tool_name", {"argument_name": "value"})]),
    )


def result(name: str, content: str) -> str:
    return f"The result of {name} is: {content}"


def after_results(chat: Conversation) -> str:
    """Asks for the kind of answer that the request allows. Small models otherwise call again."""
    if chat.must_call:
        return ""
    return f"If that is all you need, tell me the answer{_FORMS.get(chat.constraint, '')}."
