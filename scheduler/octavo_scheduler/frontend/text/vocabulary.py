"""What each token adds to a text, as bytes, since a token may hold only part of a character.

llguidance has such a table too. But it takes 0.25 s to build for 50,000 tokens, gives nothing for
the byte 0xFF, and refuses a SentencePiece decoder that has no byte fallback.
"""

import re
from collections.abc import Iterable
from functools import cache

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {char: byte for byte, char in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Vocabulary:
    """Looks single tokens up. `bytes_of(token)` is its bytes in a text: none, if special."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        # A decoder does not list its steps, so these probes find them.
        decode = tokenizer.decoder.decode if tokenizer.decoder else " ".join
        self._byte_level = decode(["aĠa"]) == "a a"
        self._byte_fallback = decode(["<0x61>"]) == "a"
        self.added_ids: dict[str, int] = {each.content: i for i, each in self._added.items()}
        self.special_ids = {name: i for name, i in self.added_ids.items() if self._added[i].special}
        # SentencePiece puts a space before a text, and takes it off again when it decodes.
        self.strips_first_space = decode(["Ġa" if self._byte_level else "▁a"]) == "a"
        self.bytes_of = cache(self._bytes_of)
        self.spelling = cache(self._spelling)
        self.piece = tokenizer.id_to_token  # as tokenizer.json has it

    def spelled_bytes_of(self, token: int) -> bytes:
        """As `bytes_of`, but a special token has its name."""
        return self.bytes_of(token) or self.spelling(token).encode()

    def text_of(self, tokens: Iterable[int]) -> str:
        """All that the tokens spell, special ones included."""
        return b"".join(map(self.spelled_bytes_of, tokens)).decode(errors="replace")

    def _spelling(self, token: int) -> str:
        """The token as logprobs show it. A special token has its name."""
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
        # Decoded after another token, because a decoder strips the space from the start of a text.
        text: str = decoder.decode(["a", piece])
        return text.removeprefix("a").encode()
