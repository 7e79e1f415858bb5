"""One growing list of tokens, and how much of it a worker has computed."""

import copy
import hashlib
from array import array
from collections.abc import Iterable

from octavo_common import wire


class Sequence:
    def __init__(self, prompt: Iterable[int], max_tokens: int, cache_salt: str) -> None:
        self.choice = 0
        # Arrays, because each step sends them as bytes.
        self.tokens = array("i", prompt)
        self.block_table = array("i")
        self.max_len = len(self.tokens) + max_tokens
        # These two look ahead: they count the steps in flight as if they had run.
        self.num_computed_tokens = 0
        self.num_pending_tokens = 0  # at the end of `tokens`, sampled but not yet reported
        # Rises whenever the blocks are given up, which voids the results still in flight.
        self.epoch = 0
        self.num_published_blocks = 0  # those that the prefix cache has been told of
        self._root_hash = hashlib.sha256(b"salt:" + cache_salt.encode()).digest()
        self._hashes: list[bytes] = []

    @property
    def num_tokens_to_compute(self) -> int:
        """0 once the last token is in flight: nothing will be sampled after it."""
        num_tokens = len(self.tokens)
        return num_tokens - self.num_computed_tokens if num_tokens < self.max_len else 0

    @property
    def num_confirmed_tokens(self) -> int:
        return len(self.tokens) - self.num_pending_tokens

    def block_hashes(self, block_size: int) -> list[bytes]:
        """One for each full block of confirmed tokens. Each covers all the tokens before it too."""
        hashes = self._hashes
        for index in range(len(hashes), self.num_confirmed_tokens // block_size):
            tokens = self.tokens[index * block_size : (index + 1) * block_size].tobytes()
            parent = hashes[-1] if hashes else self._root_hash
            hashes.append(hashlib.sha256(b"block:" + parent + tokens).digest())
        return hashes

    def copy(self) -> "Sequence":
        twin = copy.copy(self)
        twin.tokens, twin.block_table = self.tokens[:], self.block_table[:]
        twin._hashes = self._hashes[:]
        return twin

    def expect_token(self, sample: int) -> None:
        self.tokens.append(wire.pending_token(sample))
        self.num_pending_tokens += 1

    def confirm_token(self, token: int) -> int:
        """Gives the number now confirmed."""
        index = len(self.tokens) - self.num_pending_tokens
        self.tokens[index] = token
        self.num_pending_tokens -= 1
        return index + 1

    def forget_progress(self) -> None:
        """Keeps only the confirmed tokens, from which any worker can recompute the rest."""
        del self.tokens[self.num_confirmed_tokens :]
        del self.block_table[:]
        self.num_computed_tokens = self.num_pending_tokens = self.num_published_blocks = 0
        self.epoch += 1
