"""Reads arguments that are like JSON, with bare keys and other quotes, and streams them as JSON."""

import json
import re
import string

from octavo_scheduler.frontend.calls.reader import Kind, Reader, Reading
from octavo_scheduler.grammar.schemas.notations import GEMMA_QUOTE

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_NUM_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def read_arguments(reader: Reader, end: str) -> Reading[None]:
    """Reads the arguments after their opening bracket. The marker `end` closes every bracket."""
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
        if char in ")]}":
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
            if char in "([{":
                is_key = reader.take() == "{"
                reader.give(Kind.ARGUMENTS, "{" if is_key else "[")
                closers.append("}" if is_key else "]")
            elif not (yield from _string(reader)):
                yield from _word(reader, is_key, end)


def _string(reader: Reader) -> Reading[bool]:
    """Streams a string, if one is next. Within Gemma's quotes, a backslash is only a backslash."""
    for quote in (GEMMA_QUOTE, '"""', "'''", '"', "'"):
        if (yield from reader.skip(quote, or_cut_off=quote == GEMMA_QUOTE)):
            break
    else:
        return False
    reader.give(Kind.ARGUMENTS, '"')
    while not (yield from reader.is_next(quote, or_cut_off=True)) and (char := reader.take()):
        is_escape = char == "\\" and quote != GEMMA_QUOTE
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


def _word(reader: Reader, is_key: bool, end: str) -> Reading[None]:
    """Reads a bare key, a number or a constant. Any other word is an unquoted string."""
    delimiters = ",)]}:=" if is_key else ",)]}"
    word = ""
    while (yield from reader.peek()) not in delimiters and not (yield from reader.is_next(end)):
        word += reader.take()
    if (yield from reader.drop_if_cut_off()):
        return
    word = reader.spelled(word).strip()
    value = _CONSTANTS.get(word, word)
    is_json = not is_key and _JSON_WORD.fullmatch(value)
    reader.give(Kind.ARGUMENTS, value if is_json else f'"{_in_json(word)}"')


def _in_json(text: str, is_ascii: bool = False) -> str:
    return json.dumps(text, ensure_ascii=is_ascii)[1:-1]
