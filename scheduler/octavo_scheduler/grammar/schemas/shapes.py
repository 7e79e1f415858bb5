"""The parsed form of a schema. A node combines subschemas, and a shape is values of one type."""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from octavo_scheduler.grammar.schemas.formats import Pattern
from octavo_scheduler.grammar.schemas.terms import Term


@dataclass(eq=False)
class Keywords:
    """One of the caller's subschemas. A value must fit the node of each keyword."""

    nodes: dict[str, "Node"] = field(default_factory=dict)
    is_partial: bool = False  # whether a keyword in or below the subschema has been dropped


@dataclass(frozen=True)
class AllOf:
    parts: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class AnyOf:
    branches: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class OneOf:
    branches: tuple["Node", ...]


@dataclass(frozen=True)
class Not:
    node: "Node"


@dataclass(frozen=True, eq=False)
class If:
    test: "Node"
    then: "Node"
    otherwise: "Node"
    keyword: str = "if"  # for an error to name


@dataclass(frozen=True, eq=False)
class Shapes:
    """The values that have one of these shapes."""

    shapes: tuple["Shape", ...]


Node = Keywords | AllOf | AnyOf | OneOf | Not | If | Shapes

ANYTHING = AllOf(())
NOTHING = Shapes(())


def all_of(*nodes: Node) -> Node:
    """Flattens and deduplicates, so that a recursive schema has finitely many combinations."""
    if NOTHING in nodes:
        return NOTHING
    flat = (part for node in nodes for part in (node.parts if isinstance(node, AllOf) else [node]))
    parts = tuple(dict.fromkeys(flat))
    return parts[0] if len(parts) == 1 else AllOf(parts)


@dataclass(frozen=True)
class Constant:
    text: str  # null, true or false


class Low(NamedTuple):
    """A lower bound. Of two, the greater is the tighter."""

    value: float
    is_exclusive: bool = False


class High(NamedTuple):
    """An upper bound. Of two, the lesser is the tighter."""

    value: float
    is_inclusive: bool = True


@dataclass(frozen=True)
class Number:
    low: Low = Low(-math.inf)
    high: High = High(math.inf)
    multiple_of: Fraction | None = None
    is_integer: bool = False
    is_not_integer: bool = False

    @property
    def only_value(self) -> float | None:
        return self.low.value if self.low.value == self.high.value else None


@dataclass(frozen=True, eq=False)
class String:
    values: tuple[str, ...] | None = None  # the only ones allowed, if there is a list
    min_length: int = 0
    max_length: float = math.inf
    patterns: tuple[Pattern, ...] = ()
    excluded: tuple[Term, ...] = ()


@dataclass(frozen=True, eq=False)
class Array:
    prefix: tuple[Node, ...] = ()
    items: Node = ANYTHING
    min_items: int = 0
    max_items: float = math.inf
    is_unique: bool = False

    def item(self, index: int) -> Node:
        return self.prefix[index] if index < len(self.prefix) else self.items


class Unlisted(NamedTuple):
    """What one subschema asks of the values of the keys that it does not list."""

    by_pattern: tuple[tuple[str, Node], ...]
    additional: Node  # for a key that matches no pattern

    def value(self, matched: set[str]) -> Node:
        nodes = [node for pattern, node in self.by_pattern if pattern in matched]
        return all_of(*nodes) if nodes else self.additional


@dataclass(frozen=True, eq=False)
class Object:
    properties: dict[str, Node] = field(default_factory=dict)
    required: dict[str, None] = field(default_factory=dict)  # a set that keeps its order
    unlisted: tuple[Unlisted, ...] = ()
    names: Node = ANYTHING
    min_properties: int = 0
    max_properties: float = math.inf
    # These three restrict no value. Only `_closed` in solver.py reads them.
    lists_properties: bool = False
    invites_others: bool = False
    tags: tuple[str, ...] = ()

    @property
    def patterns(self) -> list[str]:
        return list(dict.fromkeys(key for each in self.unlisted for key, _ in each.by_pattern))

    def unlisted_value(self, matched: set[str]) -> Node:
        """The node for an unlisted key that matches exactly the patterns in `matched`."""
        return all_of(*(each.value(matched) for each in self.unlisted))


Shape = Constant | Number | String | Array | Object

TYPES: dict[str, tuple[Shape, ...]] = {
    "null": (Constant("null"),),
    "boolean": (Constant("true"), Constant("false")),
    "number": (Number(),),
    "string": (String(),),
    "array": (Array(),),
    "object": (Object(),),
}
EVERY_SHAPE = tuple(shape for shapes in TYPES.values() for shape in shapes)
