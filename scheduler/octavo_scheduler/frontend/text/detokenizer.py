"""Turns tokens into text as they come. Text once given out is never revised."""

import codecs
from collections.abc import Callable, Mapping


def symbol(index: int) -> str:
    """A character that stands for one token, such as a marker, until the text is given out.

    It is one of the 2,048 surrogates, which no decoded text can hold.
    """
    return chr(0xD800 + index)


class Detokenizer:
    """One choice's text. It holds back half a character."""

    def __init__(
        self,
        bytes_of: Callable[[int], bytes],
        symbols: Mapping[int, str],
        strips_first_space: bool = False,
    ) -> None:
        self._bytes_of = bytes_of
        self._symbols = symbols
        self._strips_first_space = strips_first_space
        self._held = b""

    def add(self, tokens: list[int], *, last: bool = False) -> str:
        """Takes the next tokens, and returns the text that is now certain."""
        decode = self._decode
        if self._symbols:
            text = "".join(
                decode(b"", True) + self._symbols[token]
                if token in self._symbols
                else decode(self._bytes_of(token))
                for token in tokens
            ) + decode(b"", last)
        else:
            text = decode(b"".join(map(self._bytes_of, tokens)), last)
        if self._strips_first_space and text:
            self._strips_first_space = False
            return text.removeprefix(" ")
        return text

    def _decode(self, data: bytes, is_final: bool = False) -> str:
        data = self._held + data
        text, num_used = codecs.utf_8_decode(data, "replace", is_final)
        self._held = data[num_used:]
        return text
