"""The values that two shapes have in common. Their members' nodes are joined, and not examined."""

import math
from fractions import Fraction

from octavo_scheduler.grammar.schemas import numbers, strings
from octavo_scheduler.grammar.schemas.shapes import (
    EVERY_SHAPE,
    Array,
    Constant,
    Node,
    Number,
    Object,
    Shape,
    String,
    all_of,
)


def intersect(a: Shape, b: Shape) -> Shape | None:
    """None if the shapes obviously share no value."""
    if type(a) is not type(b):
        return None
    if isinstance(a, Constant):
        return a if a == b else None
    if any(b is each for each in EVERY_SHAPE):
        return a
    match a, b:
        case Number(), Number():
            return _numbers(a, b)
        case String(), String():
            return _strings(a, b)
        case Array(), Array():
            return _arrays(a, b)
        case Object(), Object():
            return _objects(a, b)
    raise AssertionError(a)


def value_of(shape: Object, key: str) -> Node:
    if key in shape.properties:
        return shape.properties[key]
    return shape.unlisted_value({each for each in shape.patterns if strings.is_found(each, key)})


def _numbers(a: Number, b: Number) -> Number | None:
    step = a.multiple_of or b.multiple_of
    if (x := a.multiple_of) and (y := b.multiple_of):
        step = Fraction(math.lcm(x.numerator, y.numerator), math.gcd(x.denominator, y.denominator))
    shape = Number(
        max(a.low, b.low),
        min(a.high, b.high),
        step,
        a.is_integer or b.is_integer,
        a.is_not_integer or b.is_not_integer,
    )
    return None if numbers.is_empty(shape) else shape


def _strings(a: String, b: String) -> String | None:
    """Patterns are kept and not tested, since dialects differ, and no value may be lost here."""
    least, most = max(a.min_length, b.min_length), min(a.max_length, b.max_length)
    values = a.values if a.values is not None else b.values
    if values is not None:
        listed = set(values if b.values is None else b.values)
        values = tuple(each for each in values if each in listed and least <= len(each) <= most)
    if least > most or values == ():
        return None
    patterns = tuple(dict.fromkeys(a.patterns + b.patterns))
    return String(values, least, most, patterns, a.excluded + b.excluded)


def _arrays(a: Array, b: Array) -> Array | None:
    positions = range(max(len(a.prefix), len(b.prefix)))
    shape = Array(
        tuple(all_of(a.item(index), b.item(index)) for index in positions),
        all_of(a.items, b.items),
        max(a.min_items, b.min_items),
        min(a.max_items, b.max_items),
        a.is_unique or b.is_unique,
    )
    return shape if shape.min_items <= shape.max_items else None


def _objects(a: Object, b: Object) -> Object | None:
    shape = Object(
        {key: all_of(value_of(a, key), value_of(b, key)) for key in a.properties | b.properties},
        a.required | b.required,
        tuple(dict.fromkeys(a.unlisted + b.unlisted)),
        all_of(a.names, b.names),
        max(a.min_properties, b.min_properties),
        min(a.max_properties, b.max_properties),
        a.lists_properties or b.lists_properties,
        a.invites_others or b.invites_others,
        a.tags + b.tags,
    )
    return shape if max(shape.min_properties, len(shape.required)) <= shape.max_properties else None
