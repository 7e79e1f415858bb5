"""Terms: the expressions that define Lark's terminals. A term stands for a set of texts.

Unlike a regular expression, a term can hold an intersection or a complement.
"""

import json
from functools import cache

from llguidance import LLMatcher, LLTokenizer

from octavo_scheduler.grammar.schemas.errors import unenforceable

Term = str

NO_TEXT: Term = r"/[^\s\S]/"
EMPTY_TEXT: Term = '""'

_MAX_REPEATS = 2**31 - 2  # llguidance's limit, and far more than any answer's length
_BYTES = LLTokenizer("byte", slices=[])  # a token for each byte


def literal(text: str) -> Term:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(source: str) -> Term:
    return f"/{source}/" if source else EMPTY_TEXT


def quantifier(least: int, most: float) -> str:
    """For a regular expression, or for a part of a rule."""
    return f"{{{min(least, _MAX_REPEATS)},{most if most < _MAX_REPEATS else ''}}}"


def sequence(*terms: Term) -> Term:
    if NO_TEXT in terms:
        return NO_TEXT
    return " ".join(term for term in terms if term != EMPTY_TEXT) or EMPTY_TEXT


def union(*terms: Term) -> Term:
    return _joined(" | ", [term for term in terms if term != NO_TEXT] or [NO_TEXT])


def intersection(*terms: Term) -> Term:
    return NO_TEXT if NO_TEXT in terms else _joined(" & ", list(terms))


def difference(term: Term, *excluded: Term) -> Term:
    others = union(*excluded)
    return term if others == NO_TEXT else intersection(term, f"~({others})")


def matches(term: Term, text: str) -> bool:
    tokens = list(f"\n{text}\n".encode())
    return _matcher(term).validate_tokens(tokens) == len(tokens)


def is_empty(term: Term) -> bool:
    return term == NO_TEXT or not _matcher(term).validate_tokens(list(b"\n"))


@cache
def _matcher(term: Term) -> LLMatcher:
    """Matches the term between line feeds. No term holds one, so a prefix cannot match."""
    grammar = f'start: TEXT | "."\nTEXT: "\\n" {term} "\\n"'
    matcher = LLMatcher(_BYTES, grammar, log_level=0)
    if matcher.is_error():
        raise unenforceable("pattern", "for so complex an expression")
    return matcher


def _joined(operator: str, terms: list[Term]) -> Term:
    distinct = list(dict.fromkeys(terms))
    return distinct[0] if len(distinct) == 1 else f"({operator.join(distinct)})"
