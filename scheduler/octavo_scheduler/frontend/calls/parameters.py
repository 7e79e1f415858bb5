"""Looks into a tool's JSON Schema, for the formats that write one argument at a time.

Only the grammar's process compiles a schema. The look-ups here are shallow and bounded.
"""

from typing import Any, NamedTuple
from urllib.parse import quote

from octavo_scheduler.errors import invalid
from octavo_scheduler.frontend import schemas
from octavo_scheduler.frontend.calls.tool import Tool
from octavo_scheduler.grammar.schemas.keywords import restricting
from octavo_scheduler.json_values import Json

_OF_PLAIN_OBJECTS = {"type", "properties", "required", "additionalProperties"}
_MAX_REFERENCES = 16  # in a row; a longer chain is probably a cycle


class Subschema(NamedTuple):
    """One of a tool's subschemas, and its place."""

    schema: Any
    reference: str  # as a `$ref` would have it; empty if the schema is only implied


ANY_VALUE = Subschema(True, "")


class Arguments(NamedTuple):
    """A tool's arguments, one by one."""

    listed: dict[str, Subschema]
    required: set[str]
    others: Subschema | None  # the schema of unlisted arguments, or None if they are forbidden


def resolved(schema: Any, root: Json) -> Json:
    """The schema's restricting keywords. A schema that only wraps another is followed to it."""
    for _ in range(_MAX_REFERENCES):
        if not isinstance(schema, dict):
            return {} if schema is True else {"not": {}}
        match own := restricting(schema):
            case {"$ref": str(reference)} if len(own) == 1:
                if (schema := schemas.target(reference, root)) is None:
                    break
            case {"allOf": [schema]} if len(own) == 1:
                pass
            case _:
                break
    return own


def arguments_of(tool: Tool) -> Arguments:
    """Raises if one of a strict tool's keywords could not be enforced."""
    placed = _placed_keywords(tool)
    listed, place = placed.get("properties", Subschema({}, ""))
    required = placed.get("required", Subschema([], "")).schema
    if not isinstance(listed, dict):
        _refuse(tool, "properties", "needs an object")
        listed = {}
    if not (isinstance(required, list) and all(isinstance(each, str) for each in required)):
        _refuse(tool, "required", "needs a list of names")
        required = []
    others = placed.get("additionalProperties")
    own = {name: Subschema(each, f"{place}/{_escaped(name)}") for name, each in listed.items()}
    own |= {name: others or ANY_VALUE for name in required if name not in own}
    needed = set(required)
    allowed = {n: each for n, each in own.items() if each.schema is not False or n in needed}
    others = others or (None if listed else ANY_VALUE)
    return Arguments(allowed, needed, None if others and others.schema is False else others)


def _placed_keywords(tool: Tool) -> dict[str, Subschema]:
    """The keywords of the whole schema, and of any that its `$ref` leads to."""
    root = tool.schema
    placed: dict[str, Subschema] = {}
    schema, reference = root, "#"
    for _ in range(_MAX_REFERENCES):
        own = restricting(schema)
        target = schemas.target(str(own.get("$ref")), root)
        for name, value in own.items():
            if name == "$ref" and isinstance(target, dict):
                continue
            is_known = name in _OF_PLAIN_OBJECTS and (name != "type" or value == "object")
            if not is_known or (name in placed and name != "type"):
                _refuse(tool, name, "cannot be enforced across the arguments, in this format")
            placed.setdefault(name, Subschema(value, f"{reference}/{name}"))
        if not isinstance(target, dict):
            return placed
        schema, reference = target, own["$ref"]
    _refuse(tool, "$ref", "cannot be enforced where a schema is defined as itself")
    return placed


def _refuse(tool: Tool, keyword: str, reason: str) -> None:
    if tool.strict:
        raise invalid("chat.tools", f"{tool.name}: the keyword {keyword} {reason}")


def _escaped(name: str) -> str:
    return quote(name.replace("~", "~0").replace("/", "~1"))
