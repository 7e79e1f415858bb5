"""Prepares a caller's JSON Schema for llguidance."""

from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

# JSON is written on one line, as `json.dumps` writes it. So whitespace cannot run on, and more
# tokens are forced. This replaces any options in the caller's schema.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OF_OBJECTS = {"properties", "required", "minProperties", "additionalProperties", "items"}
_COMBINERS = {"allOf", "anyOf", "oneOf", "$ref", "enum", "const"}


def grammar_part(schema: Json, *, lenient: bool = False) -> Json:
    """Changes `schema`. If `lenient`, keywords that cannot be enforced are passed over."""
    _close_objects(schema)
    return {"json_schema": schema | {"x-guidance": _STYLE | {"lenient": lenient}}}


def _close_objects(schema: Json) -> None:
    """Gives an object that lists its properties no others, unless it says that it takes them.

    A schema allows others by default, and a model then invents some. Leaving them out still
    conforms, except where subschemas are combined, so such a schema stays as it is.
    """
    subschemas = list(_walk(schema))
    if any(map(_combines, subschemas)):
        return
    for each in subschemas:
        listed = each.get("properties")
        required = each.get("required", [])
        if not (listed and isinstance(listed, dict) and isinstance(required, list)):
            continue
        takes_others = "patternProperties" in each or "minProperties" in each
        if not takes_others and all(isinstance(name, str) and name in listed for name in required):
            each.setdefault("additionalProperties", False)


def _combines(schema: Json) -> bool:
    """Whether a value must fit several subschemas at once, or must not fit some."""
    combiners = _COMBINERS & schema.keys()
    return (
        len(combiners) > 1
        or bool(combiners and _OF_OBJECTS & schema.keys())
        or (isinstance(parts := schema.get("allOf"), list) and len(parts) > 1)
        or ("oneOf" in schema and "discriminator" not in schema)
    )


def _walk(schema: Any) -> Iterator[Json]:
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword, value in schema.items():
        if keyword in ("properties", "patternProperties", "$defs", "definitions"):
            children = list(value.values()) if isinstance(value, dict) else []
        elif keyword in ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"):
            children = value if isinstance(value, list) else [value]
        else:
            continue
        for child in children:
            yield from _walk(child)
