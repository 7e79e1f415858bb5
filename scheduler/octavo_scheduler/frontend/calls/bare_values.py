"""Arguments that a model writes with no quotes, so that only the schema tells 42 from "42"."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from pydantic_core import from_json

from octavo_scheduler.frontend.calls import parameters
from octavo_scheduler.frontend.calls.format import Json, Tool
from octavo_scheduler.frontend.calls.json_arguments import value_grammar
from octavo_scheduler.frontend.validation.lark import Lark, literal

_MAX_DEPTH = 3  # of unions within unions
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
    """How one argument is written: as one of some `spellings`, as JSON, or as any text.

    Under a grammar, a string that has a pattern, a format or a length is JSON, with its quotes.
    """

    schema: Any
    spellings: dict[str, Any]  # the value of each
    json_types: frozenset[str]  # those that the text may be JSON for
    takes_text: bool

    @classmethod
    def of(cls, schema: Any, tool: Tool) -> Self:
        spellings: dict[str, Any] = {}
        json_types: set[str] = set()
        takes_text = False
        for each in _alternatives(schema, parameters.schema_of(tool), _MAX_DEPTH):
            kind = str(each.get("type"))
            if (values := _listed_values(each)) is not None:
                # Templates write past values as Python does, so models learn True and None.
                spellings = {w: v for v in values for w in (cls.write(v), str(v))} | spellings
            elif kind == "string" and (len(each) == 1 or not tool.strict):
                takes_text = True
            else:
                json_types |= {kind} & _ALL_TYPES or _ALL_TYPES
        if takes_text and json_types:
            json_types.add("string")
        return cls(schema, spellings, frozenset(json_types), takes_text)

    @classmethod
    def of_each(cls, tool: Tool | None) -> dict[str, Self]:
        """By the argument's name."""
        listed = parameters.arguments_of(tool._replace(strict=False)).listed if tool else {}
        return {name: cls.of(each, tool) for name, each in listed.items() if tool}

    @classmethod
    def unknown(cls) -> Self:
        return cls(True, {}, _ALL_TYPES, takes_text=True)

    @staticmethod
    def write(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    @property
    def is_text(self) -> bool:
        """Whether any text is a right value."""
        return self.takes_text and not self.json_types

    @property
    def is_always_text(self) -> bool:
        return self.is_text and not self.spellings

    def as_json(self, text: str) -> str:
        """What cannot be read as a value of the schema's types is a string."""
        for each in (text, text.strip()):
            if each in self.spellings:
                return json.dumps(self.spellings[each], ensure_ascii=False)
        with suppress(ValueError):
            value = from_json(text.encode(errors="replace"), allow_inf_nan=False)
            if _TYPES[type(value)] & self.json_types:
                return text.strip()
        return json.dumps(text, ensure_ascii=False)

    def grammar(self, lark: Lark, tool: Tool) -> str:
        """An expression for the value, unless it `is_text`."""
        ways = list(map(literal, self.spellings))
        if self.json_types or not ways:
            ways.append(value_grammar(lark, tool, self.schema))
        return f"({' | '.join(ways)})"


def _alternatives(schema: Any, root: Json, depth: int) -> Iterator[Json]:
    """The members of a union, each with one type at most."""
    own = parameters.resolved(schema, root)
    if own.get("nullable") is True and len(own) == 2 and "type" in own:
        own = {"type": [own["type"], "null"]}
    if depth and own.keys() == {"anyOf"} and isinstance(own["anyOf"], list):
        for each in own["anyOf"]:
            yield from _alternatives(each, root, depth - 1)
    elif isinstance(own.get("type"), list):
        yield from (own | {"type": kind} for kind in own["type"])
    else:
        yield own


def _listed_values(schema: Json) -> list[Any] | None:
    """All the values that fit, if the schema lists them and each is a word on one line."""
    kind = str(schema.get("type"))
    match [value for name, value in schema.items() if name != "type"]:
        case []:
            return _VALUES.get(kind)
        case [value] if "const" in schema:
            values = [value]
        case [list(values)] if "enum" in schema:
            pass
        case _:
            return None
    fitting = [each for each in values if "type" not in schema or kind in _TYPES[type(each)]]
    is_word = [not isinstance(each, dict | list) and "\n" not in str(each) for each in fitting]
    return fitting if all(is_word) else None
