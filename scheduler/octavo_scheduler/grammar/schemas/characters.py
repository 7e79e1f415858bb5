"""Sets of characters, and the ways in which a JSON string may spell their members."""

import re
import sys
from array import array
from collections import defaultdict
from functools import cache

import regex

from octavo_common.integers import cdiv

CharSet = int  # a bit for each code point

_NUM_CODE_POINTS = sys.maxunicode + 1
_CODE_POINTS = array("I", range(_NUM_CODE_POINTS)).tobytes().decode("utf-32", "surrogatepass")
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', ['"', r"\\", r"\/", *"bfnrt"], strict=True))


def span(first: int, last: int) -> CharSet:
    return (1 << last + 1) - (1 << first)


def set_of(characters: str) -> CharSet:
    return sum(1 << ord(each) for each in set(characters))


@cache
def unicode_class(source: str) -> CharSet:
    """The members of a class such as `\\p{L}`. Raises `regex.error` for an unknown one."""
    runs = regex.finditer(f"{source}+", _CODE_POINTS)
    return sum(span(run.start(), run.end() - 1) for run in runs) & ALL


ALL = span(0, sys.maxunicode) & ~span(0xD800, 0xDFFF)  # half a surrogate pair is no character
_PRINTABLE_ASCII = span(0x20, 0x7E)
_UNESCAPED = ALL & ~span(0, 0x1F) & ~set_of('"\\')


@cache
def with_both_cases(members: CharSet) -> CharSet:
    cased = (code for run in _runs(members & unicode_class(r"\p{Cased}")) for code in run)
    others = (chr(code).swapcase() for code in cased)
    return members | set_of("".join(each for each in others if len(each) == 1))


@cache
def spellings(members: CharSet, is_complete: bool, is_bare: bool = False) -> str:
    """A regular expression for one member, as a JSON string holds it, or as bare text does.

    Unless `is_complete`, a set of printable ASCII gets no `\\u` escapes, so that a pattern's fixed
    text stays forced. Any other set gets every such escape. With only some, a model that began
    one escape could be steered into a different character.
    """
    members &= ALL
    if is_bare:
        return _brackets(members)
    options = [rf"\\{code}" for char, code in _SHORT_ESCAPES.items() if members >> ord(char) & 1]
    if members & _UNESCAPED:
        options.append(_brackets(members & _UNESCAPED))
    if members and (is_complete or members & ~_PRINTABLE_ASCII):
        options += _unicode_escapes(members)
    return "(?:" + ("|".join(options) or _brackets(0)) + ")"


def _brackets(members: CharSet) -> str:
    ranges = "".join(rf"\x{{{run[0]:x}}}-\x{{{run[-1]:x}}}" for run in _runs(members))
    return f"[{ranges}]" if ranges else r"[^\s\S]"


def _unicode_escapes(members: CharSet) -> list[str]:
    basic = members & span(0, 0xFFFF)
    options = [rf"\\u{_hex(basic, 4)}"] if basic else []
    astral = members >> 0x10000
    data = astral.to_bytes(cdiv(astral.bit_length(), 8), "little")
    highs_by_lows: dict[CharSet, CharSet] = defaultdict(int)
    for high, start in enumerate(range(0, len(data), 1024 // 8)):
        if lows := int.from_bytes(data[start : start + 1024 // 8], "little"):
            highs_by_lows[lows] |= 1 << high
    for lows, highs in highs_by_lows.items():
        options.append(rf"\\u{_hex(highs << 0xD800, 4)}\\u{_hex(lows << 0xDC00, 4)}")
    return options


def _hex(numbers: int, num_digits: int) -> str:
    """A regular expression for the numbers whose bits are set, as that many hex digits."""
    if not num_digits:
        return ""
    width = 16 ** (num_digits - 1)
    digits_by_rest: dict[int, str] = defaultdict(str)
    for digit in range(16):
        if rest := numbers >> digit * width & span(0, width - 1):
            digits_by_rest[rest] += f"{digit:x}{digit:X}" if digit > 9 else str(digit)
    options = (f"[{digits}]{_hex(rest, num_digits - 1)}" for rest, digits in digits_by_rest.items())
    return f"(?:{'|'.join(options)})"


def _runs(members: CharSet) -> list[range]:
    return [range(*run.span()) for run in re.finditer("1+", bin(members)[:1:-1])]


@cache
def any_character(is_bare: bool) -> str:
    return spellings(ALL, True, is_bare)
