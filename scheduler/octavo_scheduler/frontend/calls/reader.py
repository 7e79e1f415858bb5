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
    ARGUMENTS = enum.auto()  # belongs to the latest call


Piece = tuple[Kind, str]


def with_symbols(text: str, symbols: Mapping[str, str]) -> str:
    """The text, with each marker that is a token replaced by the marker's symbol."""
    for marker, symbol in symbols.items():
        text = text.replace(marker, symbol)
    return text


class Reader:
    """The text that has come and is not yet parsed, and the pieces that have been found."""

    def __init__(self, symbols: Mapping[str, str]) -> None:
        """`symbols` has the characters that stand for each marker that is, or holds, a token."""
        self.symbols = symbols
        self._spellings = {ord(s): marker for marker, s in symbols.items() if len(s) == 1}
        self.chars: deque[str] = deque()
        self.has_ended = False
        self.is_cut_off = False  # by max_tokens
        # Characters that have been read, and not yet given out or dropped.
        self.taken: list[str] = []
        self.pieces: list[Piece] = []

    def spelled(self, text: str) -> str:
        """The text, with each symbol replaced by its marker."""
        return text.translate(self._spellings)

    def peek(self, offset: int = 0) -> Reading[str]:
        """The unread character at `offset`, or "" past the end."""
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
        """Undoes the latest calls of `take_while` and `skip`, which together returned `text`."""
        self.chars.extendleft(reversed(text))
        count = len(text)
        while count > 0:
            count -= len(self.taken.pop())

    def is_next(self, text: str, *, or_cut_off: bool = False) -> Reading[bool]:
        """Whether `text` is next. With `or_cut_off`, a prefix that max_tokens cut off counts."""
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
        """Emits a piece that holds the taken text, or `text` in its place, and clears `taken`."""
        if text := "".join(self.taken) if text is None else text:
            self.pieces.append((kind, text))
        self.taken.clear()
