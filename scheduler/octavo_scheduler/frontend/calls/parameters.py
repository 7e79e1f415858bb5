"""Looks into a tool's JSON Schema, for the formats that write one argument at a time."""

from copy import deepcopy
from typing import Any, NamedTuple

from octavo_scheduler.errors import RequestError, invalid
from octavo_scheduler.frontend.calls.format import Json, Tool
from octavo_scheduler.frontend.validation import schemas
from octavo_scheduler.frontend.validation.lark import Lark

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_ANNOTATIONS |= {"$defs", "definitions"}
_OF_PLAIN_OBJECTS = {"type", "properties", "required", "additionalProperties"}
_MAX_REFERENCES = 16  # in a row; a longer chain is likely to be a circle
_BY_NAME = {"properties", "patternProperties", "dependencies", "dependentSchemas"}


class Properties(NamedTuple):
    """An object's schema that says nothing but what its properties are."""

    listed: Json  # each name's schema
    required: set[str]
    others: Any  # the schema of any other property; False if there may be none


def schema_of(tool: Tool) -> Json:
    """The schema of the arguments. A tool that lists none takes none."""
    schema: Json = {"type": "object"} | (tool.parameters or {})
    lists_none = not tool.parameters or schema.get("properties") == {}
    if lists_none and keywords(schema).keys() <= {"type", "properties"}:
        schema["additionalProperties"] = False
    return schema


def keywords(schema: Any) -> Json:
    """The keywords that restrict a value."""
    if not isinstance(schema, dict):
        return {} if schema is True else {"not": {}}
    return {name: value for name, value in schema.items() if name not in _ANNOTATIONS}


def resolved(schema: Any, root: Json) -> Json:
    """The keywords of the schema, or of the subschema of `root` that it only refers to."""
    own = keywords(schema)
    for _ in range(_MAX_REFERENCES):
        if own.keys() != {"$ref"} or (target := schemas.target(str(own["$ref"]), root)) is None:
            break
        own = keywords(target)
    return own


def properties_of(schema: Json) -> Properties | None:
    """None if the `resolved` schema is not that of an object, or says more of the object."""
    listed, required = schema.get("properties", {}), schema.get("required", [])
    if schema.get("type") != "object" or not schema.keys() <= _OF_PLAIN_OBJECTS:
        return None
    if not (isinstance(listed, dict) and isinstance(required, list)):
        return None
    others = schema.get("additionalProperties", not listed)
    unlisted = dict.fromkeys(map(str, required), schema.get("additionalProperties", True))
    listed = listed | {name: each for name, each in unlisted.items() if name not in listed}
    allowed = {name: each for name, each in listed.items() if each is not False or name in unlisted}
    return Properties(allowed, set(unlisted), others)


def arguments_of(tool: Tool) -> Properties:
    """The tool's arguments one by one. Raises if that would lose a strict tool's keyword."""
    root = schema_of(tool)
    own = keywords(root)
    if "$ref" in own:
        own = resolved({"$ref": own.pop("$ref")}, root) | own
    if tool.strict and (others := sorted(own.keys() - _OF_PLAIN_OBJECTS)):
        reason = "cannot be enforced across the arguments, in this model's format of calls"
        raise invalid("chat.tools", f"{tool.name}: the keyword {others[0]} {reason}")
    plain = {name: own[name] for name in own.keys() & _OF_PLAIN_OBJECTS}
    return properties_of(plain) or Properties({}, set(), True)


def json_grammar(lark: Lark, tool: Tool, schema: Any) -> str:
    """An expression for any JSON that fits a subschema of the tool's, or the whole schema.

    A tool that is not strict follows as much of the schema as can be enforced.
    """
    root = schema_of(tool)
    own = root if schema == root else _standalone(schema, root)
    try:
        part = schemas.grammar_part("chat.tools", deepcopy(own), lenient=not tool.strict)
    except RequestError as error:
        raise invalid(error.field, f"{tool.name}: {error.message}") from None
    return lark.part(part, tool.name)


def _standalone(schema: Any, root: Json) -> Json:
    """A copy of a subschema of `root`, whose `$defs` hold all that it refers to."""
    targets: list[Any] = []
    indices: dict[str, int] = {}  # by reference

    def copy(value: Any, is_schema: bool = True) -> Any:
        if isinstance(value, list):
            return list(map(copy, value))
        if not isinstance(value, dict):
            return value
        if not is_schema:
            return {name: copy(each) for name, each in value.items()}
        own = {
            name: each if name in ("const", "enum") else copy(each, name not in _BY_NAME)
            for name, each in keywords(value).items()
        }
        if (target := schemas.target(reference := str(own.get("$ref")), root)) is not None:
            if reference not in indices:
                indices[reference] = len(targets)
                targets.append(target)
            own["$ref"] = f"#/$defs/{indices[reference]}"
        return own

    own: Json = copy(keywords(schema))
    definitions = {str(index): copy(each) for index, each in enumerate(targets)}  # which may grow
    return own | {"$defs": definitions} if definitions else own
