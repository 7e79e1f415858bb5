"""Arguments that a model writes with no quotes, so that only the schema tells 42 from "42"."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from pydantic_core import from_json

from octavo_scheduler.frontend.calls import parameters
from octavo_scheduler.frontend.calls.lark import Lark
from octavo_scheduler.frontend.calls.parameters import Subschema
from octavo_scheduler.frontend.calls.tool import Tool
from octavo_scheduler.grammar.schemas.terms import literal
from octavo_scheduler.json_values import Json

_MAX_ALTERNATIVES = 256  # of a union, with those of its unions; a larger one is written as JSON
_OF_TEXT = {"type", "pattern", "format", "minLength", "maxLength"}
_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_ALL_TYPES = frozenset().union(*_TYPES.values())


@dataclass(frozen=True)
class BareValue:
    """How one argument is written: as one of some `spellings`, as JSON, or as a string's text.

    Under a grammar, a string that could also be another type's JSON has its quotes.
    """

    reference: str  # the `$ref` of the argument's subschema
    spellings: dict[str, Any]  # each listed value, by its spelling
    json_types: frozenset[str]  # the types whose values are written as JSON
    takes_text: bool
    has_rules: bool = False  # whether a keyword such as `pattern` restricts the text

    @classmethod
    def of(cls, subschema: Subschema, tool: Tool) -> Self:
        spellings: dict[str, Any] = {}
        json_types: set[str] = set()
        takes_text = has_rules = False
        for each in reversed(_alternatives(subschema.schema, tool)):
            kind = str(each.get("type"))
            if (values := _listed_values(each, tool.strict)) is not None:
                # Templates write past values as Python does, so models learn True and None.
                spellings |= {w: v for v in values for w in (cls.write(v), str(v))}
            elif kind == "string" and (each.keys() <= _OF_TEXT or not tool.strict):
                takes_text = True
                has_rules |= len(each) > 1
            else:
                json_types |= {kind} & _ALL_TYPES or _ALL_TYPES
        if takes_text and json_types:
            json_types.add("string")
        return cls(subschema.reference, spellings, frozenset(json_types), takes_text, has_rules)

    @classmethod
    def unknown(cls) -> Self:
        return cls("", {}, _ALL_TYPES, takes_text=True)

    @staticmethod
    def write(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    @property
    def is_text(self) -> bool:
        """Whether the value is never JSON."""
        return self.takes_text and not self.json_types

    @property
    def is_always_text(self) -> bool:
        return self.is_text and not self.spellings

    def as_json(self, text: str) -> str:
        """Converts the text to JSON. Text that fits none of the schema's types becomes a string."""
        for each in (text, text.strip()):
            if each in self.spellings:
                return json.dumps(self.spellings[each], ensure_ascii=False)
        with suppress(ValueError):
            value = from_json(text.encode(errors="replace"), allow_inf_nan=False)
            if _TYPES[type(value)] & self.json_types:
                return text.strip()
        return json.dumps(text, ensure_ascii=False)

    def grammar(self, lark: Lark, tool: Tool) -> str:
        """The grammar's expression for the value. Do not call this if `is_text`."""
        ways = list(map(literal, self.spellings))
        if self.json_types or not ways:
            ways.append(lark.json_of(tool, self.reference))
        return lark.rule(" | ".join(ways))


def _alternatives(schema: Any, tool: Tool) -> list[Json]:
    """The members of a union, each with one type at most."""
    root = tool.schema
    found: list[Json] = []
    waiting = [schema]
    for _ in range(_MAX_ALTERNATIVES):
        if not waiting:
            return found
        match own := parameters.resolved(waiting.pop(), root):
            case {"nullable": is_nullable, **rest}:
                waiting += [{"type": "null"}, rest] if is_nullable is True else [rest]
            case {"anyOf": list(branches)} if len(own) == 1:
                waiting += branches[:_MAX_ALTERNATIVES][::-1]
            case {"oneOf": list(branches)} if len(own) == 1 and (
                not tool.strict or _are_apart(branches[:_MAX_ALTERNATIVES], root)
            ):
                waiting += branches[:_MAX_ALTERNATIVES][::-1]
            case {"type": list(kinds)}:
                waiting += [own | {"type": str(kind)} for kind in kinds[:_MAX_ALTERNATIVES][::-1]]
            case _:
                found.append(own)
    return [{}]


def _are_apart(branches: list[Any], root: Json) -> bool:
    """Whether each branch has a distinct `type`, or each a distinct string `const`."""
    own = [parameters.resolved(each, root) for each in branches]
    tags = ([each.get(keyword) for each in own] for keyword in ("type", "const"))
    return any(
        all(isinstance(t, str) for t in each) and len(set(each)) == len(own) for each in tags
    )


def _listed_values(schema: Json, is_strict: bool) -> list[Any] | None:
    """All the values that fit, if the schema lists them and each is a word on one line."""
    kind = str(schema.get("type"))
    match schema:
        case _ if schema.keys() <= _OF_TEXT:
            return _VALUES.get(kind)
        case _ if is_strict and len(schema) - ("type" in schema) > 1:
            return None
        case {"const": value}:
            values = [value]
        case {"enum": list(values)}:
            pass
        case _:
            return None
    fitting = [each for each in values if "type" not in schema or kind in _TYPES[type(each)]]
    return fitting if all(map(_is_word, fitting)) else None


def _is_word(value: Any) -> bool:
    is_infinite = isinstance(value, float) and math.isinf(value)
    return not (is_infinite or isinstance(value, dict | list) or "\n" in str(value))
