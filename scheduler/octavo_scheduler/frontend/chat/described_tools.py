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
_IF_DONE = "If that is all you need,"


def instructions(chat: Conversation, tools: list[Json], calls: CallFormat) -> str:
    when = "If none of them fits the request, just answer it. If one does, call it"
    return _INSTRUCTIONS.format(
        tools=json.dumps(tools, ensure_ascii=False),
        when="Call the one that fits the request" if chat.must_call else when,
        example=calls.write([("tool_name", {"argument_name": "value"})]),
    )


def result(name: str, content: str) -> str:
    return f"The result of {name} is: {content}"


def after_results(chat: Conversation, is_last: bool) -> str:
    """Asks for the kind of answer that the request allows. Small models otherwise call again."""
    if chat.must_call:
        return ""
    if chat.schema and is_last:
        schema = json.dumps(chat.schema, ensure_ascii=False)
        return f"{_IF_DONE} give me the answer as JSON that fits this schema: {schema}"
    if chat.constraint in ("json_schema", "json_object"):
        return f"{_IF_DONE} give me the answer as JSON."
    return f"{_IF_DONE} tell me the answer{'' if chat.constraint else ' in plain words'}."
