"""The grammar of a call's arguments, as a JSON object.

A strict tool's arguments come in its schema's order. Any other's come in the model's own order:
in a fixed one, an optional argument is lost once the model has written a later one.
"""

import json
from typing import Any

from octavo_scheduler.frontend.calls import parameters
from octavo_scheduler.frontend.calls.format import Tool
from octavo_scheduler.frontend.validation.lark import Lark, Member, literal

_MAX_MEMBERS = 256  # of one tool, in any order; references can nest objects without end
_SPACE = r"/[ \t\n]{0,20}/"
_ANY_KEY = r'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/'


def arguments_grammar(lark: Lark, tool: Tool) -> str:
    return value_grammar(lark, tool, parameters.schema_of(tool))


def value_grammar(lark: Lark, tool: Tool, schema: Any) -> str:
    """An expression for the JSON of a subschema of the tool's."""
    if tool.strict:
        return parameters.json_grammar(lark, tool, schema)
    return _AnyOrder(lark, tool).value(schema)


class _AnyOrder:
    """Spells out the objects and their lists, and leaves all other values to the JSON Schema."""

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark = lark
        self._tool = tool
        self._root = parameters.schema_of(tool)
        self._members_left = _MAX_MEMBERS

    def value(self, schema: Any) -> str:
        return self._spelled_out(schema) or parameters.json_grammar(self._lark, self._tool, schema)

    def _spelled_out(self, schema: Any, depth: int = 0) -> str:
        """An expression, or "" if the schema has no object whose keys could be reordered."""
        own = parameters.resolved(schema, self._root)
        if properties := parameters.properties_of(own):
            return self._object(properties)
        if depth == 2:  # enough for an optional list of objects
            return ""
        if own.get("type") == "array" and own.keys() <= {"type", "items", "minItems"}:
            least = own.get("minItems", 0)
            if least in (0, 1) and (item := self._spelled_out(own.get("items"), depth + 1)):
                items = f"({item} ({self._spaced(',')} {item})*)" + "?" * (not least)
                return self._lark.rule(f"{self._spaced('[')} {items} {self._closing(']')}")
        if own.keys() == {"anyOf"} and isinstance(own["anyOf"], list) and len(own["anyOf"]) == 2:
            first, second = own["anyOf"]
            if second == {"type": "null"} and (present := self._spelled_out(first, depth + 1)):
                return self._lark.rule(f'{present} | "null"')
        return ""

    def _object(self, properties: parameters.Properties) -> str:
        listed, required, others = properties
        if not 0 < len(listed) <= min(Lark.MOST_IN_ANY_ORDER, self._members_left):
            return ""
        self._members_left -= len(listed)
        keys = {name: literal(json.dumps(name, ensure_ascii=False)) for name in listed}
        colon = self._spaced(":")
        members = [
            Member(f"{keys[name]} {colon} {self.value(each)}", name in required)
            for name, each in listed.items()
        ]
        other = ""
        if others is not False:
            key = self._lark.terminal(f"{_ANY_KEY} & ~({' | '.join(keys.values())})")
            other = f"{key} {colon} {parameters.json_grammar(self._lark, self._tool, others)}"
        inner = self._lark.in_any_order(members, self._spaced(","), other) + "?" * (not required)
        return self._lark.rule(f"{self._spaced('{')} {inner} {self._closing('}')}")

    def _spaced(self, mark: str) -> str:
        return self._lark.terminal(f'"{mark}" {_SPACE}')

    def _closing(self, mark: str) -> str:
        return self._lark.terminal(f'{_SPACE} "{mark}"')
