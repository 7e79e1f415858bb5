"""The terms for strings."""

import json
import math
from dataclasses import replace

from octavo_scheduler.grammar.schemas import terms
from octavo_scheduler.grammar.schemas.characters import any_character, spellings
from octavo_scheduler.grammar.schemas.patterns import any_text, pattern_term
from octavo_scheduler.grammar.schemas.shapes import String
from octavo_scheduler.grammar.schemas.terms import Term


def quoted(content: Term) -> Term:
    return terms.sequence(r'"\""', content, r'"\""')


def literal_term(value: str) -> Term:
    """A fixed string in its quotes, as the usual JSON writers spell it."""
    texts = [json.dumps(value, ensure_ascii=is_ascii) for is_ascii in (False, True)]
    texts += [text.replace("/", r"\/") for text in texts]
    return terms.union(*map(terms.literal, dict.fromkeys(texts)))


def content_term(shape: String, is_wide: bool = False, is_bare: bool = False) -> Term:
    """The text between the quotes, or bare. `pattern_term` says what a wide term is."""
    if shape.values is not None:
        each = (
            "".join(spellings(1 << ord(c), is_wide, is_bare) for c in text) for text in shape.values
        )
        return terms.union(*map(terms.regex, each))
    parts = [
        pattern_term(p.wide if is_wide else p.narrow, is_wide, is_bare) for p in shape.patterns
    ]
    if shape.min_length or shape.max_length < math.inf:
        parts.append(
            terms.regex(
                any_character(is_bare) + terms.quantifier(shape.min_length, shape.max_length)
            )
        )
    return terms.difference(terms.intersection(*parts or [any_text(is_bare)]), *shape.excluded)


def members(shape: String, values: tuple[str, ...], is_wide: bool = False) -> tuple[str, ...]:
    """The `values` that fit the shape."""
    if shape.values is not None:
        listed = set(shape.values)
        values = tuple(value for value in values if value in listed)
    values = tuple(each for each in values if shape.min_length <= len(each) <= shape.max_length)
    if shape.patterns or shape.excluded:
        term = content_term(replace(shape, values=None), is_wide)
        values = tuple(value for value in values if terms.matches(term, _content(value)))
    return values


def narrowed(shape: String) -> String | None:
    """Simplifies the shape to the strings that can be written. None if there are none."""
    if shape.values is not None:
        return String(values) if (values := members(shape, shape.values)) else None
    is_empty = (shape.patterns or shape.excluded) and terms.is_empty(content_term(shape))
    return None if is_empty else shape


def is_found(pattern: str, value: str) -> bool:
    return terms.matches(pattern_term(pattern, True), _content(value))


def _content(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)[1:-1]
