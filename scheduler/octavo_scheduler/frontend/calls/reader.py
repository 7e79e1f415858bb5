"""The cursor that an answer's parsers share.

A parser is a generator that reads one character at a time, and pauses when there are no more.
So what a parser finds cannot depend on where the text was cut into tokens or messages.
"""

import enum
from collections import deque
from collections.abc import Callable, Generator, Mapping
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # pauses until there is more text, and returns a T


class Kind(enum.Enum):
    """What a piece of an answer is."""

    TEXT = enum.auto()
    REASONING = enum.auto()
    NAME = enum.auto()  # begins a call
    ARGUMENTS = enum.auto()  # of the last call


Piece = tuple[Kind, str]


class Reader:
    """The text that has come and is not yet parsed, and the pieces that have been found."""

    def __init__(self, symbols: Mapping[str, str]) -> None:
        """`symbols` has the character that stands for each marker that is a token."""
        self.symbols = symbols
        self.chars: deque[str] = deque()
        self.has_ended = False
        self.is_cut_off = False  # by max_tokens
        self.taken: list[str] = []  # all that has been read since this was last cleared
        self.pieces: list[Piece] = []

    def peek(self, offset: int = 0) -> Reading[str]:
        """A character that lies ahead, or "" past the end."""
        while len(self.chars) <= offset and not self.has_ended:
            yield
        return self.chars[offset] if offset < len(self.chars) else ""

    def take(self, count: int = 1) -> str:
        text = "".join([self.chars.popleft() for _ in range(min(count, len(self.chars)))])
        if text:
            self.taken.append(text)
        return text

    def take_while(self, wanted: Callable[[str], object]) -> Reading[str]:
        text = ""
        while (char := (yield from self.peek())) and wanted(char):
            text += self.take()
        return text

    def put_back(self, text: str) -> None:
        """Undoes the last `take_while`s and `skip`s, which gave this text."""
        self.chars.extendleft(reversed(text))
        count = len(text)
        while count > 0:
            count -= len(self.taken.pop())

    def is_next(self, text: str, *, or_cut_off: bool = False) -> Reading[bool]:
        """`text` may be a marker. With `or_cut_off`, its start is enough if max_tokens ends it."""
        for offset, wanted in enumerate(self.symbols.get(text, text)):
            if (char := (yield from self.peek(offset))) != wanted:
                return or_cut_off and self.is_cut_off and offset > 0 and not char
        return bool(text)

    def skip(self, text: str, *, or_cut_off: bool = False) -> Reading[str]:
        """Takes the text, and any whitespace before it, if it is next. Returns what it took."""
        space = yield from self.take_while(str.isspace)
        if (yield from self.is_next(text, or_cut_off=or_cut_off)):
            return space + self.take(len(self.symbols.get(text, text)))
        self.put_back(space)
        return ""

    def is_at_end(self) -> Reading[bool]:
        """Whether only whitespace is left."""
        space = yield from self.take_while(str.isspace)
        is_at_end = not (yield from self.peek())
        self.put_back(space)
        return is_at_end

    def drop_if_cut_off(self) -> Reading[bool]:
        """Drops the unfinished markup that has been taken, if max_tokens ends the answer here."""
        if not ((yield from self.is_at_end()) and self.is_cut_off):
            return False
        self.chars.clear()
        self.taken.clear()
        return True

    def give(self, kind: Kind, text: str | None = None) -> None:
        """Gives out all that has been taken, or else `text` in its place."""
        if text := "".join(self.taken) if text is None else text:
            self.pieces.append((kind, text))
        self.taken.clear()
