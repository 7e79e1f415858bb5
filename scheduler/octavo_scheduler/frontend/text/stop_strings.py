"""Finds stop strings in text that arrives piece by piece."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple


class Scan(NamedTuple):
    """What `StopStrings.scan` has found."""

    match: tuple[int, str] | None  # the start and text of the first match that ends in the new text
    num_held: int  # the length of the longest ending that could still grow into a stop string


class StopStrings:
    """A request's stop strings. A scan takes time in proportion to the new text alone."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._sorted = tuple(sorted(set(stops)))
        self._first_chars = {stop[0] for stop in self._sorted}

    def scan(self, held: str, new: str) -> Scan:
        """Scans `held + new`, where `held` is the ending that the last scan said to hold back."""
        if not held and self._first_chars.isdisjoint(new):
            return Scan(None, 0)
        matches = []
        for end, char in enumerate(new, len(held) + 1):
            held += char
            if held.endswith(self._sorted):
                longest = max(filter(held.endswith, self._sorted), key=len)
                matches.append((end - len(longest), longest))
            while held and not self._could_grow(held):  # each character is dropped only once
                held = held[1:]
        return Scan(min(matches, default=None), len(held))

    def _could_grow(self, text: str) -> bool:
        """Whether a longer stop string starts with the text. Such a string sorts right after it."""
        index = bisect_right(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)


class StopMatcher:
    """Cuts one choice's text at a stop string. It holds back what could become one."""

    def __init__(self, stop_strings: StopStrings, keeps_match: bool = False) -> None:
        self._stop_strings = stop_strings
        self._keeps_match = keeps_match
        self._held = ""
        self.matched: str | None = None

    def add(self, new: str, *, may_stop: bool = True, last: bool = False) -> str:
        """Takes the next text, and returns the part that is now certain.

        A stop string that ends while `may_stop` is false counts neither now nor later.
        """
        text = self._held + new
        match, num_held = self._stop_strings.scan(self._held, new)
        if match and may_stop:
            start, self.matched = match
            return text[:start] + self.matched * self._keeps_match
        certain = len(text) if last else len(text) - num_held
        self._held = text[certain:]
        return text[:certain]
