"""Shows the model the descriptions in a response schema, which a grammar cannot convey.

Small models answer better after a list of fields than after the schema itself.
docs/structured-output.md has the wording.
"""

from collections.abc import Iterator
from typing import Any

from octavo_scheduler.frontend import schemas
from octavo_scheduler.frontend.chat.conversation import Conversation, with_system_text
from octavo_scheduler.json_values import Json

_MOST_INDENTS = 8
# The keywords whose subschemas describe the same field, or its items.
_WITHIN = ("allOf", "then", "else", "prefixItems", "items", "additionalProperties")
_UNIONS = ("anyOf", "oneOf")


def with_descriptions(chat: Conversation) -> list[Json]:
    """The messages, with the list of fields appended to the first system message."""
    schema = None if chat.must_call else chat.schema
    if not (schema and (text := description(schema, bool(chat.callable_tools)))):
        return chat.messages
    end = len(chat.messages) - chat.continue_final_message  # a continued message must not grow
    return [*with_system_text(chat.messages[:end], text), *chat.messages[end:]]


def description(root: Json, may_call: bool) -> str:
    """Empty if the schema describes nothing. A subschema's fields are listed at its first use."""
    seen: set[int] = set()
    about, fields = _read(root, root, seen)
    lines = []
    is_described = bool(about)
    waiting = [(0, *field) for field in reversed(fields)]
    while waiting:
        depth, name, schema = waiting.pop()
        text, own = _read(schema, root, seen)
        is_described |= bool(text)
        lines.append(f"{'  ' * min(depth, _MOST_INDENTS)}- {name}{': ' * bool(text)}{text}")
        waiting += [(depth + 1, *field) for field in reversed(own)]
    if not is_described:
        return ""
    kind = "a JSON object that has" if "properties" in root else "JSON that has"
    head = f"Answer with {kind} these fields:" if lines else "Answer with JSON."
    if may_call:  # a small model that is told to answer with JSON omits its calls
        head = "The fields of your final answer mean:" * bool(lines)
    return "\n".join(filter(None, [about, head, *lines]))


def _read(schema: Any, root: Json, seen: set[int]) -> tuple[str, list[tuple[str, Any]]]:
    """A value's descriptions as one line, and its fields with their schemas."""
    texts: list[str] = []
    fields: list[tuple[str, Any]] = []
    waiting = [schema]
    while waiting:
        if not isinstance(each := waiting.pop(), dict) or id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(text := each.get("description"), str):
            texts += text.split()
        if isinstance(properties := each.get("properties"), dict):
            fields += properties.items()
        for keyword in _UNIONS:
            branches = _listed(each.get(keyword))
            if len(forms := [one for one in branches if _may_have_fields(one)]) > 1:
                fields += [
                    ("(or)" if place else "(either)", one) for place, one in enumerate(forms)
                ]
                branches = [one for one in branches if not _may_have_fields(one)]
            waiting += reversed(branches)
        waiting += reversed(list(_parts(each, root)))
    return " ".join(texts), fields


def _parts(schema: Json, root: Json) -> Iterator[Any]:
    if "$ref" in schema:
        yield schemas.target(str(schema["$ref"]), root)
    for keyword in _WITHIN:
        yield from _listed(schema.get(keyword))
    if isinstance(by_pattern := schema.get("patternProperties"), dict):
        yield from by_pattern.values()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _may_have_fields(schema: Any) -> bool:
    return isinstance(schema, dict) and ("$ref" in schema or "properties" in schema)
