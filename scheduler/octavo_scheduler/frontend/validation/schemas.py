"""Prepares a caller's JSON Schema for llguidance."""

import re
from collections.abc import Iterator
from typing import Any

from octavo_scheduler.errors import invalid

Json = dict[str, Any]

MAX_OPTIONAL_PROPERTIES = 1000  # of one object; the time to compile grows with their square

# JSON is written on one line, as `json.dumps` writes it. So whitespace cannot run on, and more
# tokens are forced. This replaces any options in the caller's schema.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9]")
_MAX_EXACT = 2**53 - 1
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_OF_OBJECTS = {"properties", "required", "minProperties", "additionalProperties", "items"}
_COMBINERS = {"allOf", "anyOf", "oneOf", "$ref", "enum", "const"}


def grammar_part(field: str, schema: Json, *, lenient: bool = False) -> Json:
    """Changes `schema`. If `lenient`, keywords that cannot be enforced are passed over."""
    subschemas = list(_walk(schema))
    for each in subschemas:
        listed, required = _properties(each)
        if (count := len(listed.keys() - required)) > MAX_OPTIONAL_PROPERTIES:
            limit = f"the limit is {MAX_OPTIONAL_PROPERTIES}"
            raise invalid(field, f"an object has {count} optional properties, and {limit}")
        _narrow_bounds(each)
        if each.get("uniqueItems") is False:
            del each["uniqueItems"]
        for keyword, reason in list(_misenforced(each)):
            if not lenient:
                raise invalid(field, f"the keyword {keyword} cannot be enforced {reason}")
            del each[keyword]
    _close_objects(subschemas)
    return {"json_schema": schema | {"x-guidance": _STYLE | {"lenient": lenient}}}


def _narrow_bounds(schema: Json) -> None:
    """Brings bounds such as those of an int64 within the numbers that a float64 holds."""
    for keyword, sign in _BOUNDS.items():
        if isinstance(bound := schema.get(keyword), int | float) and sign * bound > _MAX_EXACT:
            schema[keyword] = sign * _MAX_EXACT


def _misenforced(schema: Json) -> Iterator[tuple[str, str]]:
    """Each keyword that llguidance would get wrong, or refuse even if lenient, and why."""
    for keyword in ("enum", "const"):
        if not _is_exact(schema.get(keyword)):
            yield keyword, "for a number that a float64 may round"
    for keyword in _BOUNDS:
        if isinstance(bound := schema.get(keyword), int | float) and abs(bound) > _MAX_EXACT:
            yield keyword, "beyond 2^53"
    least = schema.get("minProperties")
    if isinstance(least, int | float) and least > max(1, len(_properties(schema)[1])):
        yield "minProperties", "above 1, or the number of required ones, since a key may repeat"
    if _LOOKS_AROUND.search(re.sub(r"\\\\|\\\(", "", str(schema.get("pattern")))):
        yield "pattern", "with look-around or a back-reference"


def _is_exact(value: Any) -> bool:
    """Whether llguidance, which reads each number as a float64, writes the value back as it was."""
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    if isinstance(value, float):
        return abs(value) <= _MAX_EXACT and float(f"{value:.15g}") == value == round(value, 22)
    return not isinstance(value, int) or abs(value) <= _MAX_EXACT


def _properties(schema: Json) -> tuple[Json, set[str]]:
    """Those listed, and those required. llguidance refuses either if it is of the wrong type."""
    listed = schema.get("properties")
    required = schema.get("required")
    names = set(map(str, required)) if isinstance(required, list) else set()
    return listed if isinstance(listed, dict) else {}, names


def _close_objects(subschemas: list[Json]) -> None:
    """Gives an object that lists its properties no others, unless it says that it takes them.

    A schema allows others by default, and a model then invents some. Leaving them out still
    conforms, except where subschemas are combined, so such a schema stays as it is.
    """
    if any(map(_combines, subschemas)):
        return
    for each in subschemas:
        listed, required = _properties(each)
        takes_others = "patternProperties" in each or "minProperties" in each
        if listed and required <= listed.keys() and not takes_others:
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
