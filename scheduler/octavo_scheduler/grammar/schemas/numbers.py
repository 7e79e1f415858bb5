"""The terms for numbers.

A reader takes digits alone as an exact integer, and any other number as the nearest float64. So
each kind of text gets bounds of its own, and no rounding can take a value past one.
"""

import itertools
import json
import math
import sys
from decimal import Decimal
from fractions import Fraction
from functools import cache

from llguidance import LLMatcher

from octavo_scheduler.grammar.schemas import terms
from octavo_scheduler.grammar.schemas.shapes import High, Low, Number
from octavo_scheduler.grammar.schemas.terms import NO_TEXT, Term

_DIGITS = "(?:0|[1-9][0-9]*)"
_MANTISSA = r"[1-9](?:\.[0-9]+)?"
_MAX_DIVISOR = 100_000  # llguidance's time and memory grow with it
_MAX_FLOAT = sys.float_info.max


def is_empty(shape: Number) -> bool:
    if shape.is_integer and shape.is_not_integer:
        return True
    if step := step_of(shape):
        low, high = _multiples(shape, step)
        return low > high or (shape.is_not_integer and step.denominator == 1)
    if shape.is_not_integer and (value := shape.only_value) is not None and value % 1 == 0:
        return True
    return tuple(shape.low) >= tuple(shape.high)


def step_of(shape: Number) -> Fraction | None:
    """The number that every value must be a multiple of, if any."""
    if shape.is_integer:
        return Fraction(shape.multiple_of.numerator if shape.multiple_of else 1)
    return shape.multiple_of


def has_term(shape: Number) -> bool:
    """Whether the last digits decide if a number is a multiple. If not, use `multiples_rule`."""
    step = step_of(shape)
    if not step or shape.only_value is not None:
        return True
    is_power_of_ten = str(step.denominator).rstrip("0") == "1"
    return step.numerator == 1 and (is_power_of_ten or step.denominator <= 100)


@cache
def number_term(shape: Number) -> Term:
    if shape == Number():
        return terms.regex(rf"-?{_DIGITS}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
    if (value := shape.only_value) is not None:
        texts = [str(int(value))] if value % 1 == 0 else [f"{_decimal(value):f}"]
        texts += (
            [repr(float(value))]
            if not shape.is_integer and value == _float_bounds(shape)[0]
            else []
        )
        return terms.union(*map(terms.literal, texts))
    integers = floats = NO_TEXT
    if not shape.is_not_integer:
        integers = _between(terms.regex(_DIGITS), *_multiples(shape, Fraction(1)))
    if not shape.is_integer:
        floats = _between(_float_texts(shape), *_float_bounds(shape))
    return terms.union(integers, floats)


def multiples_rule(shape: Number) -> str | None:
    """A part of a rule, since only llguidance's own JSON compiler has a test for a remainder.

    None if the step or the values have too many digits for that compiler.
    """
    step = step_of(shape)
    assert step
    if step * 10 ** _places(step) > _MAX_DIVISOR:
        return None
    kind = int if step.denominator == 1 else float
    schema: dict[str, object] = {
        "type": "integer" if kind is int else "number",
        "multipleOf": kind(step),
    }
    limit = 2**53 - 1 if kind is int else 10 ** (15 - _places(step))  # so that none is rounded
    most = limit // step * step
    low, high = (max(-most, min(bound, most)) for bound in _multiples(shape, step))
    if shape.low.value > most or shape.high.value < -most:
        return None
    schema |= {"minimum": kind(low), "maximum": kind(high)}
    rule = f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"
    if LLMatcher.validate_grammar(f"start: {rule}"):
        return None
    return rule if shape.is_integer or kind is float else f'{rule} ".0"?'


def _multiples(shape: Number, step: Fraction) -> tuple[Fraction | float, Fraction | float]:
    """The least and the greatest multiple within the bounds."""
    low: Fraction | float = shape.low.value
    high: Fraction | float = shape.high.value
    if low > -math.inf:
        count = _exact(shape.low.value) / step
        low = (math.floor(count) + 1 if shape.low.is_exclusive else math.ceil(count)) * step
    if high < math.inf:
        count = _exact(shape.high.value) / step
        high = (math.floor(count) if shape.high.is_inclusive else math.ceil(count) - 1) * step
    return low, high


def _float_bounds(shape: Number) -> tuple[float, float]:
    """The least and the greatest float64 within the bounds."""
    low, high = (float(max(-_MAX_FLOAT, min(b.value, _MAX_FLOAT))) for b in (shape.low, shape.high))
    if Low(low) < shape.low:
        low = math.nextafter(low, math.inf)
    if High(high) > shape.high:
        high = math.nextafter(high, -math.inf)
    return low, high


def _float_texts(shape: Number) -> Term:
    texts = terms.regex(rf"{_DIGITS}\.[0-9]+|{_MANTISSA}[eE][+-]?[0-9]{{1,3}}")
    if step := shape.multiple_of:
        places = _places(step)
        if step * 10**places == 1:
            fractions = f"[0-9]{{0,{places}}}"
        else:
            digits = (f"{int(i * step * 10**places):0{places}}" for i in range(step.denominator))
            fractions = "|".join(each.rstrip("0") for each in digits)
        texts = terms.intersection(texts, terms.regex(rf"[0-9]+\.(?:{fractions})0*"))
    if shape.is_not_integer:  # with more digits, a fraction could round to an integer
        texts = terms.intersection(texts, r"/[0-9]+\.[0-9]*[1-9]/", "/.{1,16}/")
    return texts


def _between(magnitudes: Term, low: Fraction | float, high: Fraction | float) -> Term:
    """The texts of `magnitudes`, with either sign, from `low` to `high`."""

    def unsigned(least: Fraction | float, most: Fraction | float) -> Term:
        term = magnitudes
        if least > 0:
            term = terms.intersection(term, _beyond(_decimal(least), True))
        return terms.difference(term, _beyond(_decimal(most), False)) if most < math.inf else term

    if low > high:
        return NO_TEXT
    positive = unsigned(low, high) if high >= 0 else NO_TEXT
    negative = terms.sequence('"-"', unsigned(-high, -low)) if low < 0 else NO_TEXT
    return terms.union(positive, negative)


def _beyond(bound: Decimal, is_inclusive: bool) -> Term:
    """The unsigned numbers above the bound, with or without an exponent."""
    if not bound:
        return "/[0.]*[1-9].*/"
    exponent = bound.adjusted()
    digits = _digits_beyond(bound, is_inclusive)
    mantissa = terms.regex(_MANTISSA)
    if exponent >= 0:
        same = terms.regex(rf"[eE]\+?0*{exponent}")
        greater = terms.sequence(r"/[eE]\+?0*/", _plain_beyond(Decimal(exponent + 1), True))
    else:
        same = terms.regex(f"[eE]-0*{-exponent}")
        smaller = terms.difference(terms.regex(_DIGITS), _plain_beyond(Decimal(-exponent), True))
        greater = terms.union(r"/[eE]\+?[0-9]+/", terms.sequence("/[eE]-0*/", smaller))
    if exponent == 0:
        same = "/[eE][+-]?0+/"
    return terms.union(
        _plain_beyond(bound, is_inclusive),
        terms.sequence(terms.intersection(mantissa, digits), same),
        terms.sequence(mantissa, greater),
    )


def _plain_beyond(bound: Decimal, is_inclusive: bool) -> Term:
    """The numbers above a positive bound that have no exponent."""
    exponent = bound.adjusted()
    digits = _digits_beyond(bound, is_inclusive)
    if exponent >= 0:
        as_long = terms.regex(rf"[0-9]{{{exponent + 1}}}(?:\.[0-9]+)?")
        longer = terms.regex(rf"[1-9][0-9]{{{exponent + 1},}}(?:\.[0-9]+)?")
        return terms.union(terms.intersection(as_long, digits), longer)
    zeros = -exponent - 1
    fewer_zeros = terms.regex(rf"0\.0{{0,{zeros - 1}}}[1-9][0-9]*") if zeros else NO_TEXT
    as_many_zeros = terms.sequence(terms.regex(rf"0\.0{{{zeros}}}"), digits)
    return terms.union("/[1-9][0-9.]*/", fewer_zeros, as_many_zeros)


def _digits_beyond(bound: Decimal, is_inclusive: bool) -> Term:
    """The runs of digits that sort after the bound's significant ones. A point is ignored."""
    digits = "".join(map(str, bound.as_tuple().digits)).rstrip("0")
    starts = [
        r"\.?".join([*digits[:index], f"[{int(digit) + 1}-9]"])
        for index, digit in enumerate(digits)
        if digit != "9"
    ]
    starts.append(r"\.?".join(digits) + ("" if is_inclusive else "[0.]*[1-9]"))
    return terms.regex(f"(?:{'|'.join(starts)})[0-9.]*")


def _places(step: Fraction) -> int:
    return next(count for count in itertools.count() if (step * 10**count).denominator == 1)


def _decimal(value: Fraction | float) -> Decimal:
    """A float's shortest digits, or an integer's."""
    return Decimal(repr(value) if isinstance(value, float) else int(value))


def _exact(value: float) -> Fraction:
    """A fraction as it was written, so that 0.3 is a multiple of 0.1."""
    return Fraction(_decimal(value) if value % 1 else value)
