"""The random numbers that pick tokens."""

import hashlib
import struct

_KEY = struct.Struct("<3q")
_WORD = struct.Struct("<I")
_WORDS_IN_DIGEST = 16


class Draws:
    """One choice's random numbers: a uniform one in [0, 1) for each position.

    Each is a pure function of (seed, choice, position), so it survives preemption and migration.
    """

    __slots__ = ("_choice", "_digest", "_digest_index", "seed")

    def __init__(self, seed: int, choice: int) -> None:
        self.seed = seed
        self._choice = choice
        self._digest_index = -1
        self._digest = b""  # the last one made, which serves several consecutive positions

    def at(self, position: int) -> float:
        index = position // _WORDS_IN_DIGEST
        if index != self._digest_index:
            self._digest_index = index
            self._digest = hashlib.blake2b(_KEY.pack(self.seed, self._choice, index)).digest()
        word: int = _WORD.unpack_from(self._digest, position % _WORDS_IN_DIGEST * _WORD.size)[0]
        return (word >> 8) / 2**24
