"""Writes tools, calls and results as ordinary messages, for a template that knows no tools."""

import json

from octavo_scheduler.frontend.chat.conversation import Json, arguments_text
from octavo_scheduler.frontend.chat.formats import CallFormat

_INSTRUCTIONS = """\
You can use these tools:
<tools>{tools}</tools>

If none of them fits the request, just answer it. If one does, call it in this format:
{example}"""
_DEFAULT_SYSTEM = "You are a helpful assistant."
# Without it, small models make the same call again and again.
_AFTER_RESULTS = "If that is all you need, tell me the answer in plain words."


def as_plain_messages(
    messages: list[Json], tools: list[Json], calls: CallFormat, has_system_role: bool
) -> list[Json]:
    plain: list[Json] = []
    names: dict[str, str] = {}  # of the calls so far, by id
    follows_result = False
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        role = message["role"]
        content = message["content"]
        if made := message.get("tool_calls"):
            names |= {call["id"]: call["function"]["name"] for call in made}
            functions = (call["function"] for call in made)
            text = calls.write((f["name"], arguments_text(f["arguments"])) for f in functions)
            content = _joined(content, text, "\n")
        if role == "tool":
            name = names.get(message.get("tool_call_id", "")) or message.get("name", "the tool")
            content = f"The result of {name} is: {content}"
            if following.get("role") not in ("tool", "user"):
                content = _joined(content, _AFTER_RESULTS)
        if follows_result and role in ("tool", "user"):  # templates may want turns to alternate
            plain[-1]["content"].append(content)
        else:
            kept = {k: v for k, v in message.items() if k not in ("tool_calls", "tool_call_id")}
            plain.append(kept | {"role": "user" if role == "tool" else role, "content": [content]})
        follows_result = role == "tool"
    for message in plain:
        message["content"] = "\n\n".join(message["content"])
    if not tools:
        return plain
    example = calls.write([("tool_name", '{"argument_name": "value"}')])
    listed = json.dumps(tools, ensure_ascii=False)
    instructions = _INSTRUCTIONS.format(tools=listed, example=example)
    first = plain[0]
    if first["role"] == "system":
        first["content"] = _joined(first["content"], instructions)
    elif has_system_role:
        plain.insert(0, {"role": "system", "content": f"{_DEFAULT_SYSTEM} {instructions}"})
    else:
        first["content"] = _joined(instructions, first["content"])
    return plain


def _joined(first: str, second: str, separator: str = "\n\n") -> str:
    return separator.join(filter(None, [first, second]))
