"""The keywords of JSON Schema that can restrict a value. Any other is an annotation."""

from typing import Any

from octavo_scheduler.grammar.schemas.formats import FORMATS

_RESTRICTING = {
    *("type", "enum", "const", "nullable", "$ref", "$dynamicRef", "$recursiveRef"),
    *("allOf", "anyOf", "oneOf", "not", "if", "discriminator"),
    *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"),
    *("unevaluatedItems", "minLength", "maxLength", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


def restricting(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema's restricting keywords, except those such as `then` that complete another."""
    return {
        name: value
        for name, value in schema.items()
        if name in _RESTRICTING or (name == "format" and str(value) in FORMATS)
    }
