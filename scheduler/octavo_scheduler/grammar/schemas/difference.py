"""The values of one shape that another lacks, as a list of shapes.

The list may miss some such values, as when only an array's tenth item could tell the two apart. It
never has a value of the second shape.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from octavo_scheduler.grammar.schemas import strings
from octavo_scheduler.grammar.schemas.intersection import intersect, value_of
from octavo_scheduler.grammar.schemas.shapes import (
    ANYTHING,
    NOTHING,
    Array,
    High,
    Low,
    Node,
    Not,
    Number,
    Object,
    Shape,
    String,
    Unlisted,
)

Differs = Callable[
    [Node, Node], bool
]  # whether some value may fit the first node and not the other


def subtract(a: Shape, b: Shape, differs: Differs) -> list[Shape]:
    """The values of `a` that are not in `b`, for shapes that overlap.

    Each way to violate `b` is intersected with `a`.
    """
    ways: Iterator[Shape]
    match a, b:
        case Number(), Number():
            ways = _other_numbers(b)
        case String(), String():
            ways = _other_strings(a, b)
        case Array(), Array():
            ways = _other_arrays(a, b, differs)
        case Object(), Object():
            ways = _other_objects(a, b, differs)
        case _:
            return []
    return [piece for way in ways if (piece := intersect(a, way))]


def _other_numbers(b: Number) -> Iterator[Number]:
    if b.low.value > -math.inf:
        yield Number(high=High(*b.low))
    if b.high.value < math.inf:
        yield Number(low=Low(*b.high))
    if b.is_integer or (b.multiple_of and b.multiple_of.denominator == 1):
        yield Number(b.low, b.high, is_not_integer=True)
    if b.is_not_integer:
        yield Number(b.low, b.high, is_integer=True)


def _other_strings(a: String, b: String) -> Iterator[String]:
    if a.values is None:
        yield String(excluded=(strings.content_term(b, is_wide=True),))
    else:
        shared = set(strings.members(b, a.values, is_wide=True))
        yield String(tuple(value for value in a.values if value not in shared))


def _other_arrays(a: Array, b: Array, differs: Differs) -> Iterator[Array]:
    if b.min_items:
        yield Array(max_items=b.min_items - 1)
    if b.max_items < math.inf:
        yield Array(min_items=int(b.max_items) + 1)
    for index in range(max(len(a.prefix), len(b.prefix)) + 1):
        if differs(a.item(index), b.item(index)):
            yield Array((*[ANYTHING] * index, Not(b.item(index))), min_items=index + 1)


def _other_objects(a: Object, b: Object, differs: Differs) -> Iterator[Object]:
    if b.min_properties:
        yield Object(max_properties=b.min_properties - 1)
    if b.max_properties < math.inf:
        yield Object(min_properties=int(b.max_properties) + 1)
    keys = [*a.properties | b.properties | a.required | b.required]
    for key in keys:
        if key in b.required and key not in a.required:
            yield Object({key: NOTHING})
        if differs(value_of(a, key), value := value_of(b, key)):
            yield Object({key: Not(value)}, {key: None})
    value = b.unlisted_value(set())
    if not (b.patterns or a.required) and differs(a.unlisted_value(set()), value):
        others = Object(unlisted=(Unlisted((), Not(value)),), min_properties=1)
        yield replace(others, properties=dict.fromkeys(keys, NOTHING))
