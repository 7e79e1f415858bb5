"""Reads the parts of a pattern that match one character: classes, escapes and literals.

JSON Schema's patterns are ECMAScript's, where `\\w` and `\\d` are ASCII. Python's and Rust's
validators take them as Unicode. An answer must pass either, so a class is read both ways.
"""

import re
from itertools import pairwise
from typing import NamedTuple

import regex

from octavo_scheduler.grammar.schemas.characters import ALL, CharSet, set_of, span, unicode_class
from octavo_scheduler.grammar.schemas.errors import SchemaError, unenforceable

# Regexes for one escape, and one class in brackets. Classes nest only in Rust's `&&[` and `--[`.
ESCAPE = (
    r"\\(?:0[0-7]{1,2}|"
    r"[pPux]\{[^}]*\}|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|U\w{8}|u\w{4}|x\w\w|[pPc]\w|(?s:.))"
)
_POSIX = r"\[:\^?[a-z]+:\]"
_OPERAND = rf"(?:&&|--)\[(?:{ESCAPE}|[^\]\\])*+\]"
# As in Python and Rust, a first `]` is a member if the class is then closed before another opens.
_FIRST_BRACKET = rf"\^?\](?:{ESCAPE}|[^\[\]\\])*+\[?"
BRACKETS = rf"\[{_FIRST_BRACKET}\]|\[(?:{ESCAPE}|{_POSIX}|{_OPERAND}|[^\]\\])*+\]"

_ITEM = re.compile(rf"{ESCAPE}|{_POSIX}|{_OPERAND}|(?s:.)")
_CONTROLS = dict(zip("abtnvfr", "\a\b\t\n\v\f\r", strict=True))


class Class(NamedTuple):
    """The characters that a class matches, in each dialect."""

    ecmascript: CharSet
    unicode: CharSet

    def __or__(self, other: "Class") -> "Class":
        return Class(self.ecmascript | other.ecmascript, self.unicode | other.unicode)

    def __and__(self, other: "Class") -> "Class":
        return Class(self.ecmascript & other.ecmascript, self.unicode & other.unicode)

    def __invert__(self) -> "Class":
        return Class(ALL & ~self.ecmascript, ALL & ~self.unicode)


def _in_both(members: CharSet) -> Class:
    return Class(members, members)


ANY = _in_both(ALL)
DOT = ~Class(set_of("\n\r\u2028\u2029"), set_of("\n"))
_SHORTHANDS = {
    "d": Class(unicode_class("[0-9]"), unicode_class(r"\d")),
    "w": Class(unicode_class("[0-9A-Za-z_]"), unicode_class(r"[\w\p{N}]")),
    "s": Class(unicode_class(r"[\t-\r\p{Z}\ufeff]"), unicode_class(r"[\s\x1c-\x1f]")),
}


def read_class(text: str) -> Class:
    """`text` is a character, an `ESCAPE`, or `BRACKETS`."""
    if text.startswith("[^"):
        return ~_read_items(_ITEM.findall(text[2:-1]))
    return _read_items(_ITEM.findall(text[1:-1]) if text.startswith("[") else [text])


def is_ambiguous(brackets: str, has_lone_bracket: bool) -> bool:
    """Whether Rust would read a nested class or an operator. A lone `]` suggests that."""
    items = _ITEM.findall(brackets[1:-1])
    if has_lone_bracket and ("[" in items or items in ([], ["^"])):
        return True
    return any(first == second and first in ("&", "~") for first, second in pairwise(items))


def invalid_pattern(reason: str) -> SchemaError:
    return SchemaError(f"a pattern is not valid: {reason}")


def _read_items(items: list[str]) -> Class:
    found = _in_both(0)
    items.reverse()
    while items:
        item = items.pop()
        if item[:3] in ("&&[", "--["):
            found &= read_class(item[2:]) if item[0] == "&" else ~read_class(item[2:])
        elif isinstance(first := _read_item(item), Class):
            found |= first
        elif len(items) > 1 and items[-1] == "-" and isinstance(last := _read_item(items[-2]), int):
            if last < first:
                raise invalid_pattern(f"the range {item}-{items[-2]} is backwards")
            found |= _in_both(span(first, last))
            del items[-2:]
        else:
            found |= _in_both(1 << first)
    return found


def _read_item(item: str) -> Class | int:
    """A class, or one code point."""
    if len(item) == 1:
        return ord(item)
    letter = item[1]
    try:
        if item[0] == "[":
            return _in_both(unicode_class(f"[{item}]") & span(0, 0x7F))
        if letter in "pP" and item[2:]:
            return _in_both(unicode_class(item))
        if letter in "uUx":
            halves = "".join(chr(int(half.strip("{}"), 16)) for half in item[2:].split(r"\u"))
            return ord(halves.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass"))
    except (ValueError, OverflowError, regex.error):
        raise invalid_pattern(f"{item} is unknown") from None
    if shorthand := _SHORTHANDS.get(letter.lower()):
        return shorthand if letter.islower() else ~shorthand
    if letter == "0":  # in octal
        return int(item[1:], 8)
    if letter == "c" and item[2:]:
        return ord(item[2]) % 32
    if letter in _CONTROLS:
        return ord(_CONTROLS[letter])
    if letter.isascii() and letter.isalnum():
        raise unenforceable("pattern", f"with {item}")
    return ord(letter)
