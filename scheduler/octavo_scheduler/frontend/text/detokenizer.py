"""Turns tokens into text as they come. Text once given out is never revised."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back an unfinished character, and any ending that could grow into a stop string."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = stop_strings
        self._unfinished, self._held = b"", ""
        self.matched_stop: str | None = None

    def add(self, token_bytes: bytes, *, may_stop: bool = True, last: bool = False) -> str:
        """The text that is now certain."""
        data = self._unfinished + token_bytes
        new, used = codecs.utf_8_decode(data, "replace", last)
        self._unfinished = data[used:]
        text = self._held + new
        if may_stop:
            # Only a match that ends in the new text counts: an older one came before min_tokens.
            starts = [
                (text.find(stop, max(0, len(self._held) - len(stop) + 1)), len(stop), stop)
                for stop in self._stop_strings
            ]
            if matches := [match for match in starts if match[0] >= 0]:
                start, _, self.matched_stop = min(matches)
                return text[:start]
        certain = len(text) if last else self._start_of_possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _start_of_possible_stop(self, text: str) -> int:
        earliest = len(text)
        for stop in self._stop_strings:
            start = text.find(stop[0], max(0, len(text) - len(stop) + 1), earliest)
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1, earliest)
            if start >= 0:
                earliest = start
        return earliest
