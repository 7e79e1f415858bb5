"""Splits an answer into reasoning, text and tool calls, as it grows."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

from octavo_scheduler.frontend.calls.format import CallPlace
from octavo_scheduler.frontend.calls.reader import Kind, Piece, Reader, Reading, with_symbols
from octavo_scheduler.frontend.chat.formats import ReasoningFormat, Syntax


class OutputParser:
    """One choice's parser. `symbols` has the character that stands for each marker token.

    Whitespace around reasoning and calls is dropped. A false start of a call is text.
    """

    def __init__(self, syntax: Syntax, symbols: Mapping[str, str]) -> None:
        self._syntax = syntax
        starts = [syntax.reasoning.start] if syntax.reasoning else []  # a token and a word, perhaps
        self._reader = Reader({**{each: with_symbols(each, symbols) for each in starts}, **symbols})
        self.is_reasoning = syntax.starts_in_reasoning
        self._answer_end = ""  # the marker that is to close the answer's text, if one opened it
        self._parsing = self._parse()

    def add(self, text: str, *, last: bool = False, is_cut_off: bool = False) -> list[Piece]:
        """Takes the next text, and returns the pieces that are now certain."""
        reader = self._reader
        reader.chars.extend(text)
        reader.has_ended = last
        reader.is_cut_off = is_cut_off
        next(self._parsing, None)
        runs = groupby(reader.pieces, itemgetter(0))  # a name is always followed by arguments
        reader.pieces = []
        return [(kind, "".join(piece[1] for piece in run)) for kind, run in runs]

    def _parse(self) -> Reading[None]:
        reader = self._reader
        reasoning = self._syntax.reasoning
        if reasoning and (self.is_reasoning or (yield from reader.skip(reasoning.start))):
            yield from self._reasoning(reasoning)
        if self._syntax.calls:
            yield from self._text_and_calls()
        while self._answer_end and (yield from self._take_text()):
            reader.give(Kind.TEXT)
        reader.give(Kind.TEXT)
        while (yield from reader.peek()):
            reader.take(len(reader.chars))
            reader.give(Kind.TEXT)

    def _reasoning(self, reasoning: ReasoningFormat) -> Reading[None]:
        reader = self._reader
        calls = self._syntax.calls
        self.is_reasoning = True
        yield from reader.take_while(str.isspace)
        reader.taken.clear()
        while not (yield from reader.skip(reasoning.end)):
            yield from reader.take_while(str.isspace)
            if calls and (yield from reader.is_next(calls.start)):
                yield from self._calls_in_reasoning(reasoning)
            elif not reader.take():
                reader.taken.clear()
                return
            reader.give(Kind.REASONING)
        self.is_reasoning = False
        for char in reasoning.gap:
            if (yield from reader.is_next(char)):
                reader.take()
        if (yield from reader.skip(reasoning.answer_start, or_cut_off=True)):
            self._answer_end = reasoning.answer_end
        reader.taken.clear()

    def _calls_in_reasoning(self, reasoning: ReasoningFormat) -> Reading[None]:
        """Reads calls that end the answer, whose reasoning the model has forgotten to close.

        If anything follows the calls, they were only a draft or a mention, and stay reasoning.
        """
        reader = self._reader
        after_reasoning = replace(self._syntax, reasoning=None, starts_in_reasoning=False)
        trial = OutputParser(after_reasoning, reader.symbols)
        pieces: list[Piece] = []
        space = ""
        while not (pieces and pieces[-1][0] is Kind.TEXT):
            if (yield from reader.is_next(reasoning.end)):
                break
            if char := reader.take():
                space = space + char if char.isspace() else ""
                pieces += trial.add(char)
                continue
            pieces += trial.add("", last=True)
            names = {text for kind, text in pieces if kind is Kind.NAME}
            has_text = any(kind is Kind.TEXT for kind, _ in pieces)
            if names and names <= self._syntax.tools.keys() and not (has_text or reader.is_cut_off):
                reader.pieces += pieces
                reader.taken.clear()
                return
            break
        reader.put_back(space)

    def _text_and_calls(self) -> Reading[None]:
        reader = self._reader
        syntax = self._syntax
        assert syntax.calls
        is_first = True
        follows_call = False
        while True:
            place = CallPlace(is_first, is_expected=follows_call or syntax.must_call)
            is_first = False
            if (yield from syntax.calls.read(reader, syntax.tools, place)):
                follows_call = True
                continue
            is_false_start = bool(reader.taken)
            if not (is_false_start or (yield from self._take_text())) and follows_call:
                reader.taken.clear()
            reader.give(Kind.TEXT)
            follows_call = False
            if not (syntax.may_call_after_text and (yield from reader.peek())):
                return

    def _take_text(self) -> Reading[bool]:
        """Takes any whitespace, and one more character. Returns whether there was one."""
        reader = self._reader
        if closing := (yield from reader.skip(self._answer_end, or_cut_off=True)):
            if (yield from reader.is_at_end()):
                reader.chars.clear()
                reader.taken.clear()
                return False
            reader.put_back(closing)
        yield from reader.take_while(str.isspace)
        return bool(reader.take())
