"""What each token adds to a text, as bytes, since a token may hold only part of a character."""

import re
from functools import cache

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {char: byte for byte, char in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        decoder = repr(tokenizer.decoder)
        self._byte_level, self._byte_fallback = "ByteLevel" in decoder, "ByteFallback" in decoder
        self.bytes_of = cache(self._bytes_of)

    def spelling(self, token: int) -> str:
        if token in self._added:
            return str(self._added[token].content)
        return self.bytes_of(token).decode(errors="replace")

    def _bytes_of(self, token: int) -> bytes:
        piece: str | None = self._tokenizer.id_to_token(token)
        if piece is None or (token in self._added and self._added[token].special):
            return b""
        if self._byte_level and token not in self._added:
            return b"".join(bytes([_BYTE_OF[c]]) if c in _BYTE_OF else c.encode() for c in piece)
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        if self._byte_level:
            return piece.encode()
        if (decoder := self._tokenizer.decoder) is None:
            return f" {piece}".encode()
        # Behind another token, because a decoder strips the space from the start of a text.
        text: str = decoder.decode(["a", piece])
        return text.removeprefix("a").encode()
