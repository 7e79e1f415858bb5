"""Rewrites a tool's schema in the few keywords that Gemma 4's and gpt-oss's templates read."""

import json
from typing import Any

from octavo_scheduler.frontend import schemas
from octavo_scheduler.json_values import Json

_MAX_REFERENCES = 256  # that are written out for one tool, since each may hold further ones
_MAX_DEPTH = 32


def simplified(root: Json) -> Json:
    """Only what the model is shown changes. A grammar still follows the caller's schema."""
    budget = _MAX_REFERENCES

    def simple(schema: Any, within: tuple[str, ...]) -> Any:
        """`within` has an entry for each enclosing schema: any reference that led to it."""
        nonlocal budget
        if not isinstance(schema, dict) or len(within) > _MAX_DEPTH:
            return schema
        own = {k: v for k, v in schema.items() if k not in ("$defs", "definitions", "$ref")}
        reference = str(schema.get("$ref", ""))
        if isinstance(target := schemas.target(reference, root), dict):
            budget -= 1
            if reference in within or budget < 0:  # a recursive schema is shown once
                return {"type": target.get("type", "object")} | own
            return simple(target | own, (*within, reference))
        within += ("",)
        if isinstance(branches := own.pop("anyOf", None) or own.pop("oneOf", None), list):
            others = [each for each in branches if each != {"type": "null"}]
            own |= {"nullable": True} if len(others) < len(branches) else {}
            if len(others) == 1 and isinstance(others[0], dict):
                return simple(others[0] | own, within)
            own["oneOf"] = [simple(each, within) for each in others]
            # Gemma's template reads no union. The caller's own text cannot grow with the nesting.
            own["description"] = f"{own.get('description', '')} One of: {_text(others)}".strip()
        if isinstance(properties := own.get("properties"), dict):
            own["properties"] = {name: simple(each, within) for name, each in properties.items()}
        if "items" in own:
            own["items"] = simple(own["items"], within)
        if "default" in own and own.keys() & {"enum", "oneOf"}:  # gpt-oss's takes only text there
            own["default"] = _text(own["default"])
        return own

    result: Json = simple(root, ("#",))
    return result


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
