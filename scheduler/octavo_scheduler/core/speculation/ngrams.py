"""Prompt lookup: finds a sequence's last tokens earlier in it, and copies from there."""

from array import array
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from octavo_scheduler.core.request.draft import Draft
from octavo_scheduler.core.request.state import Sequence
from octavo_scheduler.core.speculation.drafter import Drafter

_SIZES = (4, 2)  # of the n-grams in the index
_LONGEST_MATCH = 32  # a match is followed back no further than this
_EVEN_MATCH = 3  # the length of match after which the next token is as often right as wrong
_SLOTS_FOR_TOKEN = 4 * len(_SIZES)
_BULK = 32  # numpy indexes this many tokens or more


class NgramDrafter(Drafter):
    """Proposes what followed the best match. The longer the match, the likelier each token."""

    def __init__(self) -> None:
        self._indexes = WeakKeyDictionary[Sequence, NgramIndex]()

    def propose(self, sequence: Sequence, depth: int) -> Draft | None:
        if not (index := self._indexes.get(sequence)):
            index = self._indexes[sequence] = NgramIndex(sequence.tokens)
        length = len(sequence.tokens)
        source, matched = index.best_match(length)
        if matched < min(_SIZES):
            return None
        # The copy covers a pending token too. Where it reaches the end, it repeats itself.
        offsets = range(sequence.num_pending, sequence.num_pending + depth)
        tokens = [sequence.tokens[source + offset % (length - source)] for offset in offsets]
        chances = [_chance_after(matched + offset) for offset in offsets]
        if sequence.num_pending:
            chances[0] *= _chance_after(matched)
        return Draft(tokens, chances)


class NgramIndex:
    """A hash table from each n-gram of a growing list to the position after its latest occurrence.

    A collision only loses a match, since every match is checked against the tokens. So the table is
    a flat array, which numpy can fill for a long prompt without stalling the scheduler.
    """

    def __init__(self, tokens: "array[int]") -> None:
        self._tokens = tokens
        self._table = array("i")
        self._num_indexed = 0
        self._distance = 0  # from the last match to the end of the tokens at that time

    def best_match(self, length: int) -> tuple[int, int]:
        """The earlier position whose preceding tokens best match those before `length`.

        Returns that position, and the length of the match.
        """
        self._extend(length)
        keys = (_hash(self._tokens[length - size : length]) for size in _SIZES if size < length)
        found = [self._table[key % len(self._table)] for key in keys]
        # The last match comes first, so a copy stays with its source where the text repeats.
        sources = [length - self._distance, *found] if self._distance else found
        source = matched = 0
        for each in dict.fromkeys(sources):
            if (count := self._match_length(each, length)) > matched:
                source, matched = each, count
        if matched:
            self._distance = length - source
        return source, matched

    def _match_length(self, source: int, end: int) -> int:
        tokens = self._tokens
        longest = min(source, _LONGEST_MATCH)
        count = 0
        while count < longest and tokens[source - count - 1] == tokens[end - count - 1]:
            count += 1
        return count

    def _extend(self, length: int) -> None:
        """Indexes the n-grams that are followed by one of the first `length` tokens."""
        if len(self._table) < length * _SLOTS_FOR_TOKEN // 2:
            self._table = array("i", bytes(4 * (length * _SLOTS_FOR_TOKEN + 1)))
            self._num_indexed = 0
        table = self._table
        for size in _SIZES:
            start = max(size, self._num_indexed)
            if length - start >= _BULK:
                tokens = np.array(self._tokens[start - size : length - 1], np.int64)
                keys = _hash(np.lib.stride_tricks.sliding_window_view(tokens, size).T)
                np.frombuffer(table, np.int32)[keys % len(table)] = np.arange(start, length)
            else:
                for end in range(start, length):
                    table[_hash(self._tokens[end - size : end]) % len(table)] = end
        self._num_indexed = length


def _hash(ngram: Any) -> Any:
    """Hashes one n-gram, or many n-grams at once if each token is an array."""
    key = 0
    for token in ngram:
        key = (key + token + 1) * 1_000_000_007 & 0x7FFFFFFF
    return key


def _chance_after(matched: int) -> float:
    return matched / (matched + _EVEN_MATCH)
