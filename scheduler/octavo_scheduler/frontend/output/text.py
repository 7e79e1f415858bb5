"""Takes one choice's tokens through the detokenizer, the parser and the stop strings."""

import re
from functools import lru_cache

from octavo_scheduler.frontend.calls.reader import Kind, Piece
from octavo_scheduler.frontend.chat.formats import HARMONY, Syntax
from octavo_scheduler.frontend.output.channels import ChannelParser
from octavo_scheduler.frontend.output.parser import OutputParser
from octavo_scheduler.frontend.request import TextOptions
from octavo_scheduler.frontend.text.detokenizer import Detokenizer, symbol
from octavo_scheduler.frontend.text.stop_strings import StopMatcher, StopStrings
from octavo_scheduler.frontend.text.vocabulary import Vocabulary
from octavo_scheduler.outputs import FinishReason

_MAX_SYMBOLS_IN_STOPS = 2000


@lru_cache(maxsize=8)  # the prompts of one call share their stop strings
def _special_tokens_in(stops: tuple[str, ...], vocabulary: Vocabulary) -> list[str]:
    """The spellings, longest first."""
    text = "\0".join(stops)
    found = [each for each in vocabulary.special_ids if each in text] if stops else []
    return sorted(found, key=len, reverse=True)[:_MAX_SYMBOLS_IN_STOPS]


def parser_of(syntax: Syntax, symbols: dict[str, str]) -> OutputParser:
    return (ChannelParser if syntax.reasoning is HARMONY else OutputParser)(syntax, symbols)


class TextRules:
    """What all of a request's choices have in common, worked out once.

    Markers, and special tokens that a stop string spells, pass through as symbols.
    """

    def __init__(self, options: TextOptions, vocabulary: Vocabulary) -> None:
        self.options = options
        keeps_special = options.keeps_special_tokens
        self.bytes_of = vocabulary.spelled_bytes_of if keeps_special else vocabulary.bytes_of
        markers = options.syntax.marker_ids if options.syntax else {}
        spelled = () if keeps_special else _special_tokens_in(options.stop_strings, vocabulary)
        in_stops = [each for each in spelled if each not in markers]
        self.symbols = {each: symbol(index) for index, each in enumerate([*markers, *in_stops])}
        self.symbols_by_id = {vocabulary.added_ids[each]: s for each, s in self.symbols.items()}
        # Tables for `str.translate`. A marker that the parser has not used is spelled out.
        self.marker_spellings = {ord(self.symbols[each]): each for each in markers}
        self.stop_spellings = {ord(self.symbols[each]): each for each in in_stops}
        self.stop_erasures = dict.fromkeys(self.stop_spellings)
        forms = list(options.stop_strings)
        if in_stops:
            pattern = re.compile("|".join(map(re.escape, in_stops)))
            forms += [pattern.sub(lambda match: self.symbols[match[0]], each) for each in forms]
        self.stop_strings = StopStrings(forms) if forms else None

    @property
    def needs_each_token(self) -> bool:
        """Whether tokens must be read as they arrive, to find the exact one where a part ends."""
        return bool(self.stop_strings or self.options.syntax)


class ChoiceText:
    """One choice's text, reasoning and calls. Stop strings apply to the text alone."""

    def __init__(self, rules: TextRules) -> None:
        self._rules = rules
        options = rules.options
        self._detokenizer = Detokenizer(
            rules.bytes_of, rules.symbols_by_id, options.strips_first_space
        )
        self._parser = options.syntax and parser_of(options.syntax, rules.symbols)
        self._stops = rules.stop_strings and StopMatcher(rules.stop_strings, options.keeps_stop)
        self.matched_stop = ""

    @property
    def is_reasoning(self) -> bool:
        return bool(self._parser and self._parser.is_reasoning)

    def add(self, tokens: list[int], finish: FinishReason | None, may_stop: bool) -> list[Piece]:
        """The pieces that these tokens make certain. A final stop token has no text."""
        rules = self._rules
        last = finish is not None
        hides_last = finish is FinishReason.STOP and not rules.options.keeps_stop
        text = self._detokenizer.add(tokens[:-1] if hides_last else tokens, last=last)
        pieces = [(Kind.TEXT, text)]
        if self._parser:
            pieces = self._parser.add(text, last=last, is_cut_off=finish is FinishReason.LENGTH)
            pieces = [(kind, each.translate(rules.marker_spellings)) for kind, each in pieces]
        return self._up_to_stop(self._stops, pieces, may_stop, last) if self._stops else pieces

    def _up_to_stop(
        self, stops: StopMatcher, pieces: list[Piece], may_stop: bool, last: bool
    ) -> list[Piece]:
        rules = self._rules
        kept = []
        for kind, text in pieces:
            if kind is Kind.NAME:  # no stop string spans a call
                kept.append((Kind.TEXT, stops.add("", last=True)))
            kept.append((kind, stops.add(text, may_stop=may_stop) if kind is Kind.TEXT else text))
            if stops.matched:
                self.matched_stop = stops.matched.translate(rules.stop_spellings)
                break
        if last and not stops.matched:
            kept.append((Kind.TEXT, stops.add("", last=True)))
        if rules.stop_erasures:
            return [(kind, text.translate(rules.stop_erasures)) for kind, text in kept]
        return kept
