"""Turns the markers of reasoning into tables of token ids, since the scheduler sees no text."""

from functools import cache

from octavo_scheduler.frontend.text.vocabulary import Vocabulary
from octavo_scheduler.token_rules import Marker


@cache  # it reads the whole vocabulary
def tables(start: str, end: str, vocabulary: Vocabulary, size: int) -> tuple[Marker, Marker]:
    """The two markers, over the first `size` tokens. An added token counts only as that token."""
    spellings = [vocabulary.bytes_of(token) for token in range(size)]
    start_id, end_id = map(vocabulary.added_ids.get, (start, end))
    blanks = {token: 0 for token, data in enumerate(spellings) if not data.strip()}
    if start_id is None or end_id is None:
        first = _spelled_start(start.encode(), end.encode(), spellings, blanks)
        return first, _spelled_end(end.encode(), spellings)
    return Marker((blanks | {start_id: 1},), (start_id,)), Marker(({end_id: 1},), (end_id,))


def _spelled_start(
    marker: bytes, end: bytes, spellings: list[bytes], blanks: dict[int, int]
) -> Marker:
    """Only whitespace may come before the marker. Its last token may also begin the end marker."""
    steps: list[dict[int, int]] = [blanks, *({} for _ in marker[1:])]
    rests = _rests(marker)
    for token, data in enumerate(spellings):
        if data.lstrip() in marker or data.lstrip().startswith(rests):
            for state, table in enumerate(steps):
                text = (marker[:state] + data).lstrip()
                written, rest = text[: len(marker)], text[len(marker) :]
                if marker.startswith(written):
                    table[token] = len(written) + _num_written(end, rest)
    return Marker(tuple(steps), _next_ids(marker, spellings))


def _spelled_end(marker: bytes, spellings: list[bytes]) -> Marker:
    steps: list[dict[int, int]] = [{} for _ in marker]
    rests = _rests(marker)
    for token, data in enumerate(spellings):
        if data in marker or data.startswith(rests) or marker[:1] in data:
            for state, table in enumerate(steps):
                following = _num_written(marker, marker[:state] + data)
                if following != steps[0].get(token, 0):
                    table[token] = following
    return Marker(tuple(steps), _next_ids(marker, spellings))


def _num_written(marker: bytes, text: bytes) -> int:
    """How many of the marker's bytes are written: all of them, or a prefix that ends the text."""
    if marker in text:
        return len(marker)
    written = text[max(0, text.rfind(marker[:1])) :]  # no marker repeats its first character
    return len(written) if marker.startswith(written) else 0


def _next_ids(marker: bytes, spellings: list[bytes]) -> tuple[int, ...]:
    """For each number of bytes written, the longest token that goes on from there."""
    parts = {data: token for token, data in enumerate(spellings) if data and data in marker}
    return tuple(parts[max(filter(rest.startswith, parts), key=len)] for rest in _rests(marker))


def _rests(marker: bytes) -> tuple[bytes, ...]:
    """What is left to write in each state."""
    return tuple(marker[state:] for state in range(len(marker)))
