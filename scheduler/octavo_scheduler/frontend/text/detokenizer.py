"""Turns tokens into text as they come. Text once given out is never revised."""

import codecs

from octavo_scheduler.frontend.text.stop_strings import StopStrings

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """One choice's text. It holds back half a character, and what could become a stop string."""

    def __init__(self, stop_strings: StopStrings | None) -> None:
        self._stop_strings = stop_strings
        self._decoder = _Utf8Decoder("replace")
        self._held = ""
        self.matched_stop: str | None = None

    def add(self, token_bytes: bytes, *, may_stop: bool = True, last: bool = False) -> str:
        """Takes the next bytes, and returns the text that is now certain.

        A stop string that ends while `may_stop` is false counts neither now nor later.
        """
        new = self._decoder.decode(token_bytes, last)
        if not self._stop_strings:
            return new
        text = self._held + new
        match, num_held = self._stop_strings.scan(self._held, new)
        if match and may_stop:
            start, self.matched_stop = match
            return text[:start]
        certain = len(text) if last else len(text) - num_held
        self._held = text[certain:]
        return text[:certain]
