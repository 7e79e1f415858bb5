"""Turns the markers of reasoning into tables of token ids, since the scheduler sees no text."""

from functools import cache
from string import whitespace

from octavo_scheduler.frontend.calls.reader import with_symbols
from octavo_scheduler.frontend.chat.formats import marker_ids
from octavo_scheduler.frontend.text.vocabulary import Vocabulary
from octavo_scheduler.token_rules import Marker


@cache  # it reads the whole vocabulary
def tables(start: str, end: str, vocabulary: Vocabulary, size: int) -> tuple[Marker, Marker]:
    """The two markers, over the first `size` tokens. An added token counts only as that token."""
    markers = marker_ids(vocabulary.added_ids)
    # One character for each byte, and one past those for each marker that is a token.
    symbols = {marker: chr(256 + index) for index, marker in enumerate(markers)}
    spellings = [vocabulary.bytes_of(token).decode("latin-1") for token in range(size)]
    for marker, token in markers.items():
        if token < size:
            spellings[token] = symbols[marker]
    start, end = with_symbols(start, symbols), with_symbols(end, symbols)
    return _start(start, end, spellings), _end(end, spellings)


def _start(marker: str, end: str, spellings: list[str]) -> Marker:
    """Only whitespace may come before the marker. Its last token may also begin the end marker."""
    steps: list[dict[int, int]] = [{} for _ in marker]
    rests = _rests(marker)
    for token, data in enumerate(spellings):
        if (own := data.lstrip(whitespace)) in marker or own.startswith(rests):
            for state, table in enumerate(steps):
                text = (marker[:state] + data).lstrip(whitespace)
                written, rest = text[: len(marker)], text[len(marker) :]
                if marker.startswith(written):
                    table[token] = len(written) + _num_written(end, rest)
    return Marker(tuple(steps), _next_ids(marker, spellings))


def _end(marker: str, spellings: list[str]) -> Marker:
    steps: list[dict[int, int]] = [{} for _ in marker]
    rests = _rests(marker)
    for token, data in enumerate(spellings):
        if data in marker or data.startswith(rests) or marker[:1] in data:
            for state, table in enumerate(steps):
                following = _num_written(marker, marker[:state] + data)
                if following != steps[0].get(token, 0):
                    table[token] = following
    return Marker(tuple(steps), _next_ids(marker, spellings))


def _num_written(marker: str, text: str) -> int:
    """How much of the marker is written: all of it, or a prefix that ends the text."""
    if marker in text:
        return len(marker)
    written = text[max(0, text.rfind(marker[:1])) :]  # no end marker repeats its first character
    return len(written) if marker.startswith(written) else 0


def _next_ids(marker: str, spellings: list[str]) -> tuple[int, ...]:
    """For each number of characters written, the longest token that goes on from there."""
    parts = {data: token for token, data in enumerate(spellings) if data and data in marker}
    return tuple(parts[max(filter(rest.startswith, parts), key=len)] for rest in _rests(marker))


def _rests(marker: str) -> tuple[str, ...]:
    """What is left to write in each state."""
    return tuple(marker[state:] for state in range(len(marker)))
