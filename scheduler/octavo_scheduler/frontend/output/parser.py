"""Splits an answer into reasoning, text and tool calls, as it grows.

The parser is a generator that reads one character at a time, and pauses when there are no more.
So what it finds cannot depend on where the text was cut into tokens or messages.
"""

import enum
import json
from collections import deque
from collections.abc import Callable, Generator
from itertools import groupby
from operator import itemgetter
from typing import TypeVar

from octavo_scheduler.frontend.chat.formats import TOOL_NAME, Syntax

T = TypeVar("T")
Reading = Generator[None, None, T]  # pauses until there is more text, and returns a T

_ARGUMENT_KEYS = ('"arguments"', '"parameters"')


class Kind(enum.Enum):
    """What a piece of an answer is."""

    TEXT = enum.auto()
    REASONING = enum.auto()
    NAME = enum.auto()  # begins a call
    ARGUMENTS = enum.auto()  # of the last call


Piece = tuple[Kind, str]


class _Reader:
    """The text that has come and is not yet parsed."""

    def __init__(self) -> None:
        self.chars: deque[str] = deque()
        self.has_ended = False
        self.is_cut_off = False  # by max_tokens
        self.taken: list[str] = []  # all that has been read since this was last cleared

    def peek(self, offset: int = 0) -> Reading[str]:
        """A character that lies ahead, or "" past the end."""
        while len(self.chars) <= offset and not self.has_ended:
            yield
        return self.chars[offset] if offset < len(self.chars) else ""

    def take(self, count: int = 1) -> str:
        text = "".join([self.chars.popleft() for _ in range(min(count, len(self.chars)))])
        self.taken.append(text)
        return text

    def take_while(self, wanted: Callable[[str], object]) -> Reading[str]:
        text = ""
        while (char := (yield from self.peek())) and wanted(char):
            text += self.take()
        return text

    def is_next(self, text: str, *, or_cut_off: bool = False) -> Reading[bool]:
        for offset, wanted in enumerate(text):
            if (char := (yield from self.peek(offset))) != wanted:
                return or_cut_off and self.is_cut_off and offset > 0 and not char
        return bool(text)

    def skip(self, text: str, *, or_cut_off: bool = False) -> Reading[bool]:
        """Reads past the text, and any whitespace before it, if it is next."""
        space = yield from self.take_while(str.isspace)
        if (yield from self.is_next(text, or_cut_off=or_cut_off)):
            self.take(len(text))
            return True
        self.chars.extendleft(reversed(space))
        del self.taken[len(self.taken) - len(space) :]
        return False


class OutputParser:
    """One choice's parser. `symbols` has the character that stands for each marker token.

    Whitespace around reasoning and calls is dropped. What begins as a call and is none is text.
    """

    def __init__(self, syntax: Syntax, symbols: dict[str, str]) -> None:
        self._syntax = syntax
        self._symbols = symbols
        self._reader = _Reader()
        self._pieces: list[Piece] = []
        self.is_reasoning = syntax.starts_in_reasoning
        self._parsing = self._parse()

    def add(self, text: str, *, last: bool = False, is_cut_off: bool = False) -> list[Piece]:
        """Takes the next text, and returns the pieces that are now certain."""
        self._reader.chars.extend(text)
        self._reader.has_ended = last
        self._reader.is_cut_off = is_cut_off
        next(self._parsing, None)
        runs = groupby(self._pieces, itemgetter(0))  # a name is always followed by arguments
        self._pieces = []
        return [(kind, "".join(piece[1] for piece in run)) for kind, run in runs]

    def _parse(self) -> Reading[None]:
        yield from self._reasoning()
        if self._syntax.calls:
            yield from self._text_and_calls()
        while (yield from self._reader.peek()):
            self._reader.take(len(self._reader.chars))
            self._give(Kind.TEXT)

    def _reasoning(self) -> Reading[None]:
        reader = self._reader
        if not (reasoning := self._syntax.reasoning):
            return
        if not (self.is_reasoning or (yield from reader.skip(self._marker(reasoning.start)))):
            return
        self.is_reasoning = True
        yield from reader.take_while(str.isspace)
        reader.taken.clear()
        while not (yield from reader.skip(self._marker(reasoning.end))):
            yield from reader.take_while(str.isspace)
            if not reader.take():
                reader.taken.clear()
                return
            self._give(Kind.REASONING)
        self.is_reasoning = False
        for char in reasoning.gap:
            if (yield from reader.is_next(char)):
                reader.take()
        reader.taken.clear()

    def _text_and_calls(self) -> Reading[None]:
        reader = self._reader
        follows_call = False
        while True:
            if (yield from self._calls(is_expected=follows_call or self._syntax.must_call)):
                follows_call = True
                continue
            has_failed = bool(reader.taken)
            if not has_failed:
                yield from reader.take_while(str.isspace)
                if not reader.take() and follows_call:
                    return
            self._give(Kind.TEXT)
            follows_call = False
            if not (self._syntax.may_call_after_text and (yield from reader.peek())):
                return

    def _calls(self, is_expected: bool) -> Reading[bool]:
        """Reads a start marker and its calls, if they are next. A false start stays taken."""
        reader = self._reader
        calls = self._syntax.calls
        assert calls
        start = self._marker(calls.start)
        if start and not (yield from reader.skip(start, or_cut_off=is_expected)):
            return False
        is_list = bool(start) and (yield from reader.skip("["))
        while True:
            if not (yield from self._json_call()) and not (yield from self._named_call()):
                if reader.taken and (start or is_expected):
                    yield from reader.take_while(str.isspace)
                    if not (yield from reader.peek()) and reader.is_cut_off:
                        reader.taken.clear()
                return False
            reader.taken.clear()
            while calls.end and (yield from reader.skip("}")):  # one too many
                pass
            if not (yield from reader.skip("," if is_list else ";")):
                yield from reader.take_while(lambda char: calls.end and char.isspace())
                if not (calls.end and (yield from reader.is_next("{"))):
                    break
        if is_list:
            yield from reader.skip("]")
        yield from reader.skip(self._marker(calls.end), or_cut_off=True)
        reader.taken.clear()
        return True

    def _json_call(self) -> Reading[bool]:
        """Reads `{"name": ..., "arguments": ...}`. Arguments that follow the name are streamed."""
        reader = self._reader
        is_marked = bool(self._syntax.calls and self._syntax.calls.start)
        if not (yield from reader.skip("{")):
            return False
        name = arguments = ""
        has_begun = has_other_keys = False
        while (key := (yield from self._json_value())) and (yield from reader.skip(":")):
            yield from reader.take_while(str.isspace)
            if (
                key in _ARGUMENT_KEYS
                and name
                and not has_begun
                and (yield from reader.is_next("{"))
            ):
                has_begun = True
                yield from self._stream_call(name)
            elif key in _ARGUMENT_KEYS:
                arguments = yield from self._json_value()
            elif key == '"name"' and not has_begun:
                name = _string_in((yield from self._json_value()))
                if not (
                    TOOL_NAME.fullmatch(name) if is_marked else name in self._syntax.tool_names
                ):
                    return False
            elif key in ('"type"', '"id"'):
                yield from self._json_value()
            elif is_marked or has_begun:
                has_other_keys = True
                yield from self._json_value()
            else:  # an answer that is JSON, which must not be held back
                return False
            if not (yield from reader.skip(",")):
                break
        is_closed = yield from reader.skip("}")
        if has_begun or not (
            is_closed and name and (arguments or (is_marked and not has_other_keys))
        ):
            return has_begun
        self._pieces.append((Kind.NAME, name))
        has_none = arguments in ("", "null", '""')
        self._pieces.append(
            (Kind.ARGUMENTS, "{}" if has_none else _string_in(arguments) or arguments)
        )
        return True

    def _named_call(self) -> Reading[bool]:
        """Reads Mistral's `name[CALL_ID]id[ARGS]{...}`, where the id is optional."""
        reader = self._reader
        if not (self._syntax.calls and self._syntax.calls.name == "mistral"):
            return False
        yield from reader.take_while(str.isspace)
        name = yield from reader.take_while(TOOL_NAME.fullmatch)
        if (yield from reader.skip(self._marker("[CALL_ID]"))):
            yield from reader.take_while(str.isalnum)
        yield from reader.skip(self._marker("[ARGS]"))
        yield from reader.take_while(str.isspace)
        if not (TOOL_NAME.fullmatch(name) and (yield from reader.is_next("{"))):
            return False
        yield from self._stream_call(name)
        return True

    def _stream_call(self, name: str) -> Reading[None]:
        self._pieces.append((Kind.NAME, name))
        self._reader.taken.clear()
        yield from self._json_value(lambda: self._give(Kind.ARGUMENTS))

    def _json_value(self, on_char: Callable[[], None] = lambda: None) -> Reading[str]:
        """Reads one value, without checking it. An end marker ends it too, but not in a string."""
        reader = self._reader
        assert self._syntax.calls
        end = self._marker(self._syntax.calls.end)
        yield from reader.take_while(str.isspace)
        chars = []
        depth = 0
        in_string = is_escaped = False
        while char := (yield from reader.peek()):
            if in_string:
                in_string = is_escaped or char != '"'
                is_escaped = not is_escaped and char == "\\"
            elif (not depth and char in ",:]}") or (yield from reader.is_next(end)):
                break
            else:
                in_string = char == '"'
                depth += (char in "[{") - (char in "]}")
            chars.append(reader.take())
            on_char()
            if not (depth or in_string) and char in '"]}':
                break
        return "".join(chars).strip()

    def _give(self, kind: Kind) -> None:
        """Gives out all that has been taken."""
        if text := "".join(self._reader.taken):
            self._pieces.append((kind, text))
        self._reader.taken.clear()

    def _marker(self, text: str) -> str:
        return self._symbols.get(text, text)


def _string_in(value: str) -> str:
    """What a JSON string holds, or "" if the value is no string."""
    try:
        text = json.loads(value) if value.startswith('"') else ""
    except ValueError:
        return ""
    return str(text).encode(errors="replace").decode()
