"""Reads arguments that are like JSON, with bare keys and other quotes, and streams them as JSON."""

import ast
import json
import re
import string
from contextlib import suppress

from octavo_scheduler.frontend.calls.reader import Kind, Reader, Reading
from octavo_scheduler.grammar.schemas.notations import GEMMA_QUOTE

_JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_NUM_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_QUOTES = (GEMMA_QUOTE, '"""', "'''", '"', "'", 'r"', "r'")
_PYTHON_WORD = re.compile(r"True|False|None|[-+]?[0-9._]{1,100}([eE][-+]?[0-9]{1,3})?")


def read_arguments(reader: Reader, end: str, *, is_python: bool) -> Reading[None]:
    """Reads the arguments after their opening bracket. The marker `end` closes every bracket."""
    openings, closings = ("([{", ")]}") if is_python else ("[{", "]}")
    closers = ["}"]
    reader.give(Kind.ARGUMENTS, "{")
    is_key = True
    comma = ""  # held back, since Python allows one before a closing bracket
    while closers:
        yield from reader.take_while(str.isspace)
        char = yield from reader.peek()
        if not char or (yield from reader.is_next(end, or_cut_off=True)):
            is_cut_off = reader.is_cut_off and not (yield from reader.is_next(end))
            reader.give(Kind.ARGUMENTS, "" if is_cut_off else "".join(reversed(closers)))
            return
        if char in closings:
            reader.take()
            reader.give(Kind.ARGUMENTS, closers.pop())
            is_key, comma = False, ""
        elif char == ",":
            reader.take()
            is_key, comma = closers[-1] == "}", ", "
        elif is_key and char in ":=":
            reader.take()
            reader.give(Kind.ARGUMENTS, ": ")
            is_key = False
        else:
            reader.give(Kind.ARGUMENTS, comma)
            comma = ""
            if char in openings:
                is_key = reader.take() == "{"
                reader.give(Kind.ARGUMENTS, "{" if is_key else "[")
                closers.append("}" if is_key else "]")
            elif not (yield from _string(reader)):
                separator = "=" if is_python and len(closers) == 1 else ":"
                yield from _word(reader, separator * is_key, f",{closings}", end)


def _string(reader: Reader) -> Reading[bool]:
    """Streams a string, if one is next. Within Gemma's quotes, a backslash is only a backslash."""
    for quote in _QUOTES:
        if (yield from reader.skip(quote, or_cut_off=quote == GEMMA_QUOTE)):
            break
    else:
        return False
    is_raw, quote = quote.startswith("r"), quote.removeprefix("r")
    reader.give(Kind.ARGUMENTS, '"')
    while not (yield from reader.is_next(quote, or_cut_off=True)) and (char := reader.take()):
        if char == "\\" and is_raw and (yield from reader.peek()):
            char += reader.take()
        is_escape = char == "\\" and quote != GEMMA_QUOTE and not is_raw
        text = (yield from _escape(reader)) if is_escape else _in_json(reader.spelled(char))
        reader.give(Kind.ARGUMENTS, text)
    is_closed = (yield from reader.is_next(quote)) or not reader.is_cut_off
    yield from reader.skip(quote, or_cut_off=True)
    reader.give(Kind.ARGUMENTS, '"' * is_closed)
    return True


def _escape(reader: Reader) -> Reading[str]:
    """JSON's spelling of the escape, Python's or JSON's, whose backslash has been taken."""
    char = yield from reader.peek()
    if not char and reader.is_cut_off:
        return ""
    if char and char in '"\\/bfnrt':
        return "\\" + reader.take()
    if char == "'":
        return reader.take()
    digits = ""
    for offset in range(count := _NUM_HEX_DIGITS.get(char, 0)):
        if (digit := (yield from reader.peek(1 + offset))) in string.hexdigits:
            digits += digit
    if not 0 < count == len(digits) or int(digits, 16) > 0x10FFFF:
        return r"\\"
    reader.take(1 + count)
    return f"\\u{digits}" if char == "u" else _in_json(chr(int(digits, 16)), is_ascii=True)


def _word(reader: Reader, separator: str, delimiters: str, end: str) -> Reading[None]:
    """Reads a bare key, which its `separator` follows, or else a bare value."""
    word = ""
    while (char := (yield from reader.peek())) not in delimiters and not (
        yield from reader.is_next(end)
    ):
        if separator and word.rstrip().endswith(separator):
            opens_value = char in "\"'([{" or (yield from reader.is_next(GEMMA_QUOTE))
            if opens_value or separator == "=":
                break
        word += reader.take()
    if (yield from reader.drop_if_cut_off()):
        return
    if not separator:
        text = reader.spelled(word).strip()
        reader.give(Kind.ARGUMENTS, _scalar(text) or f'"{_in_json(text)}"')
        return
    # A key such as xml:lang may hold the separator, and so may a string that lacks its quotes.
    key, _, rest = word.rpartition(separator)
    if not key or (rest.strip() and not _scalar(rest.strip())):
        key = word.partition(separator)[0]
    reader.put_back(word[len(key) :])
    reader.give(Kind.ARGUMENTS, f'"{_in_json(reader.spelled(key).strip())}"')


def _scalar(word: str) -> str:
    """JSON's spelling of a number or a constant, Python's or JSON's. Empty for any other word."""
    if _JSON_WORD.fullmatch(word):
        return word
    if _PYTHON_WORD.fullmatch(word):
        with suppress(ValueError, SyntaxError):
            return json.dumps(ast.literal_eval(word), allow_nan=False)
    return ""


def _in_json(text: str, is_ascii: bool = False) -> str:
    return json.dumps(text, ensure_ascii=is_ascii)[1:-1]
