"""How a value's parts are spelled: as JSON, or as a model spells a call's arguments."""

import re
from dataclasses import dataclass, replace
from typing import ClassVar

from octavo_scheduler.grammar.schemas import strings, terms
from octavo_scheduler.grammar.schemas.rules import Rules
from octavo_scheduler.grammar.schemas.shapes import String
from octavo_scheduler.grammar.schemas.terms import Term

MAX_INDENT = 40
GEMMA_QUOTE = '<|"|>'

_NAMES = ("OPEN_OBJECT", "CLOSE_OBJECT", "OPEN_ARRAY", "CLOSE_ARRAY", "COMMA", "COLON")
# Whitespace is part of the punctuation's lexeme, since llguidance's lexer never backtracks. A space
# of its own would lose to any longer lexeme of a tool call that starts like the answer.
_GAP = rf"(?: |\r?\n[ \t]{{0,{MAX_INDENT}}})?"
_SPACED = (rf"\{{{_GAP}", rf"{_GAP}\}}", rf"\[{_GAP}", rf"{_GAP}\]", f" ?,{_GAP}", f" ?:{_GAP}")
_BRACKETS = (r"\{", r"\}", r"\[", r"\]")
_IN_A_KEY = r"""[^\s\x00-\x1f\x7f=:,{}\[\]()<"'\\]"""
_BARE_KEY = f"{_IN_A_KEY}+( {_IN_A_KEY}+)*"
_UNESCAPED = terms.regex(r'[^"\\]*')  # JSON spells these texts as they are


@dataclass(frozen=True)
class Notation:
    """JSON. The methods return Lark expressions, or lists of alternative ones."""

    punctuation: tuple[str, ...] = _SPACED  # a regular expression for each of `_NAMES`
    is_arguments: bool = False  # whether the value is a call's arguments, and so an object
    has_bare_keys: ClassVar[bool] = False
    around_object: ClassVar[str] = "OPEN_OBJECT %s CLOSE_OBJECT"
    colon: ClassVar[str] = "COLON"

    @property
    def inner(self) -> "Notation":
        """The notation of the values within an object or an array."""
        return replace(self, is_arguments=False)

    def terminals(self) -> str:
        pairs = zip(_NAMES, self.punctuation, strict=True)
        return "".join(f"\n{name}: /{source}/" for name, source in pairs)

    def strings(self, rules: Rules, shapes: list[String]) -> list[str]:
        each = [
            strings.quoted(strings.content_term(shape))
            if shape.values is None
            else terms.union(*map(strings.literal_term, shape.values))
            for shape in shapes
        ]
        return _unless_empty(rules, terms.union(*each))

    def string(self, rules: Rules, value: str) -> str:
        ways = self.strings(rules, [String((value,))])
        return ways[0] if ways else rules.add()

    def listed_key(self, rules: Rules, key: str) -> str:
        if self.has_bare_keys and re.fullmatch(_BARE_KEY, key):
            return rules.terminal(terms.literal(key))
        return self.string(rules, key)

    def other_keys(self, rules: Rules, content: Term) -> list[str]:
        """`content` is the text between the quotes, as JSON spells the keys."""
        if not self.has_bare_keys:
            return [rules.terminal(strings.quoted(content))]
        bare = terms.intersection(content, terms.regex(_BARE_KEY))
        return [] if terms.is_empty(bare) else [rules.terminal(bare)]


SPACED = Notation()
ONE_LINE = Notation((*_BRACKETS, ", ", ": "))


@dataclass(frozen=True)
class Keywords(Notation):
    """Python's keyword arguments, whose values are JSON: `(city="Oslo", days=[1, 2])`."""

    punctuation: tuple[str, ...] = ONE_LINE.punctuation
    is_arguments: bool = True
    has_bare_keys = True
    around_object = '"(" %s ")"'
    colon = '"="'

    @property
    def inner(self) -> Notation:
        return ONE_LINE


@dataclass(frozen=True)
class Gemma(Notation):
    """Bare keys, and strings with no escapes: `{city:<|"|>Oslo<|"|>,days:[1,2]}`."""

    punctuation: tuple[str, ...] = (*_BRACKETS, ",", ":")
    is_arguments: bool = True
    quote_id: int | None = None  # if the quote is a token
    has_bare_keys = True

    def strings(self, rules: Rules, shapes: list[String]) -> list[str]:
        content = terms.union(*map(_bare_content, shapes))
        if self.quote_id is not None:
            token = f"<[{self.quote_id}]>"
            return [f"{token} {each} {token}" for each in _unless_empty(rules, content)]
        quote, anything = terms.literal(GEMMA_QUOTE), terms.regex("(?s:.*)")
        content = terms.difference(content, f"{anything} {quote} {anything}")
        return _unless_empty(rules, terms.sequence(quote, content, quote))


FOR_CALLS = {"gemma": Gemma, "keywords": Keywords}


def _bare_content(shape: String) -> Term:
    if not shape.excluded:
        return strings.content_term(shape, is_bare=True)
    # Exclusions are spelled as in JSON, so they hold only for texts that need no escape.
    term = terms.intersection(strings.content_term(shape), _UNESCAPED)
    return terms.NO_TEXT if terms.is_empty(term) else term


def _unless_empty(rules: Rules, term: Term) -> list[str]:
    return [] if term == terms.NO_TEXT else [rules.terminal(term)]
