"""Translates a schema's `pattern` to a term for a string's text, in JSON or bare."""

import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from octavo_scheduler.grammar.schemas import classes, terms
from octavo_scheduler.grammar.schemas.characters import any_character, spellings, with_both_cases
from octavo_scheduler.grammar.schemas.classes import Class, invalid_pattern
from octavo_scheduler.grammar.schemas.errors import unenforceable
from octavo_scheduler.grammar.schemas.terms import EMPTY_TEXT, NO_TEXT, Term

_QUANTIFIER = re.compile(r"([*+?]|\{\d+(?:,\d*)?\}|\{,\d+\})\??")
_SPACED = re.compile(r"\{ *\d+ *(?:, *\d* *)?\}")  # a quantifier in Rust, and text elsewhere
_GROUP = r"\((?:\?(?:<?[=!]|P?<\w+>|[a-zA-Z-]*[:)]))?"
_TOKEN = re.compile(
    "|".join(
        [_QUANTIFIER.pattern, _SPACED.pattern, _GROUP, classes.ESCAPE, classes.BRACKETS, "(?s:.)"]
    )
)


def any_text(is_bare: bool) -> Term:
    return terms.regex(f"{any_character(is_bare)}*")


@cache
def pattern_term(pattern: str, is_wide: bool, is_bare: bool = False) -> Term:
    """The texts in which the pattern is found.

    The narrow term has the texts that every validator matches. The wide term has every spelling of
    any text that some validator matches, so its complement is safe to generate.
    """
    anything = any_text(is_bare)
    whole = _Parser(pattern, is_wide, is_bare).parse()
    at_start, later = _followed_by(whole, _Rest(anything, anything), anything)
    if at_start == later:
        return terms.sequence(anything, later)
    return terms.union(at_start, terms.sequence(terms.regex(f"{any_character(is_bare)}+"), later))


@dataclass
class _Plain:
    """A part with no assertion in it, which is therefore an ordinary regular expression."""

    source: str
    may_be_empty: bool


@dataclass
class _Sequence:
    parts: list["_Part"]


@dataclass
class _Choice:
    options: list["_Part"]


@dataclass
class _Start:
    """`^`."""


@dataclass
class _End:
    """`$`, and the texts that may still follow it."""

    remainder: Term


@dataclass
class _LookAhead:
    part: "_Part"
    is_negative: bool


_Part = _Plain | _Sequence | _Choice | _Start | _End | _LookAhead


class _Rest(NamedTuple):
    """What may follow a point in the text. `^` makes that depend on whether it is the start."""

    at_start: Term
    later: Term


def _followed_by(part: _Part, rest: _Rest, anything: Term) -> _Rest:
    """An assertion restricts what follows it, so a pattern is translated from its end."""
    match part:
        case _Plain(source, may_be_empty):
            later = terms.sequence(terms.regex(source), rest.later)
            if not may_be_empty or rest.at_start == rest.later:
                return _Rest(later, later)
            not_empty = terms.difference(terms.regex(source), EMPTY_TEXT)
            return _Rest(terms.union(rest.at_start, terms.sequence(not_empty, rest.later)), later)
        case _Sequence(parts):
            for each in reversed(parts):
                rest = _followed_by(each, rest, anything)
            return rest
        case _Choice(options):
            at_start, laters = zip(
                *(_followed_by(each, rest, anything) for each in options), strict=True
            )
            return _Rest(terms.union(*at_start), terms.union(*laters))
        case _Start():
            return _Rest(rest.at_start, NO_TEXT)
        case _End(remainder):
            return _Rest(
                *(remainder if t == anything else terms.intersection(t, remainder) for t in rest)
            )
        case _LookAhead(inner, is_negative):
            ahead = _followed_by(inner, _Rest(anything, anything), anything)
            return _Rest(*map(terms.difference if is_negative else terms.intersection, rest, ahead))


def _check_one_meaning(tokens: list[str]) -> None:
    """Refuses syntax that dialects read differently, unless the author's intent is clear."""
    has_lone_bracket = "]" in tokens
    for token in tokens:
        if token.startswith("[") and classes.is_ambiguous(token, has_lone_bracket):
            advice = "so put a \\ before any [, ], & or ~ in it"
            raise invalid_pattern(f"dialects differ on the class {token[:80]}, {advice}")
        if " " in token and _SPACED.fullmatch(token):
            raise invalid_pattern(f"dialects differ on {token[:80]}, so remove its spaces")


class _Parser:
    """Parses the regular parts of ECMAScript's, Python's and Rust's syntaxes."""

    def __init__(self, pattern: str, is_wide: bool, is_bare: bool) -> None:
        self._tokens = [token[0] for token in _TOKEN.finditer(pattern)][::-1]
        self._is_wide = is_wide
        self._is_bare = is_bare
        self._flags: frozenset[str] = frozenset()

    def parse(self) -> _Part:
        _check_one_meaning(self._tokens)
        part = self._choice()
        if self._tokens:
            raise invalid_pattern("a ) closes no group")
        return part

    def _choice(self) -> _Part:
        options = [self._sequence()]
        while self._tokens[-1:] == ["|"]:
            self._tokens.pop()
            options.append(self._sequence())
        plain = [each for each in options if isinstance(each, _Plain)]
        if len(plain) < len(options):
            return _Choice(options)
        source = "|".join(each.source for each in plain)
        return _Plain(f"(?:{source})", any(each.may_be_empty for each in plain))

    def _sequence(self) -> _Part:
        parts: list[_Part] = [_Plain("", True)]
        while self._skip_comments() and self._tokens[-1] not in ("|", ")"):
            part, last = self._repeated(self._atom(self._tokens.pop())), parts[-1]
            if isinstance(part, _Plain) and isinstance(last, _Plain):
                last.source += part.source
                last.may_be_empty &= part.may_be_empty
            else:
                parts.append(part)
        if len(parts) == 1:
            return parts[0]
        return _Sequence(parts[1:] if parts[0] == _Plain("", True) else parts)

    def _skip_comments(self) -> list[str]:
        """The remaining tokens, without the whitespace and comments that the flag `x` ignores."""
        while "x" in self._flags and self._tokens and self._tokens[-1].strip() in ("", "#"):
            if self._tokens.pop() == "#":
                while self._tokens and self._tokens.pop() != "\n":
                    pass
        return self._tokens

    def _repeated(self, part: _Part) -> _Part:
        if not (found := self._skip_comments() and _QUANTIFIER.fullmatch(self._tokens[-1])):
            return part
        self._tokens.pop()
        quantifier = found[1].replace("{,", "{0,")
        if (counts := re.fullmatch(r"\{(\d+),(\d+)\}", quantifier)) and (
            float(counts[1]) > float(counts[2])
        ):
            raise invalid_pattern(f"the counts {quantifier[:40]} are backwards")
        if isinstance(part, _Plain):
            may_be_absent = bool(re.match(r"[*?]|\{0+\D", quantifier))
            return _Plain(f"{part.source}{quantifier}", part.may_be_empty or may_be_absent)
        if quantifier != "?":
            raise unenforceable("pattern", "with ^, $ or a look-ahead in a repeated group")
        return _Choice([part, _Plain("", True)])

    def _atom(self, token: str) -> _Part:
        if token in ("[", "\\") or _QUANTIFIER.fullmatch(token):
            raise invalid_pattern(f"it has a stray {token}")
        if token in (r"\b", r"\B", "(?<=", "(?<!"):
            raise unenforceable("pattern", f"with {token}")
        if token in ("^", r"\A"):
            return _Start()
        if token in ("$", r"\z", r"\Z"):  # Python's `$` also matches before a last line feed
            line_feed = terms.regex(f"{spellings(1 << 10, True, self._is_bare)}?")
            return _End(line_feed if self._is_wide else EMPTY_TEXT)
        if token.startswith("("):
            return self._group(token)
        return _Plain(spellings(self._members(token), self._is_wide, self._is_bare), False)

    def _members(self, token: str) -> int:
        if token == ".":
            found = classes.ANY if "s" in self._flags else classes.DOT
        elif "i" not in self._flags:
            found = classes.read_class(token)
        elif token.startswith("[^"):
            found = ~Class(*map(with_both_cases, ~classes.read_class(token)))
        else:
            found = Class(*map(with_both_cases, classes.read_class(token)))
        if self._is_wide:
            return found.ecmascript | found.unicode
        return found.ecmascript & found.unicode

    def _group(self, opening: str) -> _Part:
        outside = self._flags, self._is_wide
        if flags := re.fullmatch(r"\(\?(\w*)-?(\w*)[:)]", opening):
            if unknown := set(flags[1]) - set("isuUx"):
                raise unenforceable("pattern", f"with the flag {min(unknown)}")
            self._flags = (self._flags | set(flags[1])) - set(flags[2])
            if opening.endswith(")"):
                return _Plain("(?:)", True)
        self._is_wide ^= opening == "(?!"
        part = self._choice()
        self._flags, self._is_wide = outside
        if not self._tokens:
            raise invalid_pattern("a group is not closed")
        self._tokens.pop()
        return _LookAhead(part, opening == "(?!") if opening in ("(?=", "(?!") else part
