"""One growing list of tokens, and how much of it a worker has computed."""

import copy
import sys
from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING

from octavo_common import wire
from octavo_scheduler.block_hashes import extend_hashes
from octavo_scheduler.core.draws import Draws
from octavo_scheduler.params import Params

if TYPE_CHECKING:
    from octavo_scheduler.core.speculation.drafter import Draft


class Sequence:
    """A prompt and the tokens generated after it: one choice, or one beam.

    Its state runs ahead of the worker, by counting the steps in flight as if they had run. So
    `tokens` may end with pending tokens: placeholders for samples whose results have not arrived,
    and any forced or drafted tokens just before those.
    Only the methods below change `num_computed_tokens`, `num_pending_tokens` and `epoch`.
    """

    __slots__ = (  # each token touches these, and slots save a cache miss
        "__weakref__",
        "_cache_root",
        "_hashes",
        "_pause_len",
        "awaits_mask",
        "block_table",
        "choice",
        "draws",
        "epoch",
        "id",
        "is_on_worker",
        "max_len",
        "num_computed_tokens",
        "num_pending_tokens",
        "num_published_blocks",
        "parent",
        "position_offset",
        "stop_len",
        "tokens",
        "unverified",
    )  # fmt: skip

    def __init__(self, prompt: Iterable[int], params: Params, hashes: list[bytes]) -> None:
        self.choice = 0
        self.draws = Draws(params.sampling.seed, self.choice)
        self.id = 0  # what its worker calls it; set anew whenever it is given blocks
        self.is_on_worker = False  # whether a step has sent the worker its block table
        self.parent: Sequence | None = None  # what it was forked from, until its table is sent
        self.tokens = array("i", prompt)  # an array, because steps send it as bytes
        self.block_table = array("i")  # for each block of positions, an entry for each KV group
        # `stop_len` is the end of the answer, or a stop for LongRoPE.
        # A request that only scores its prompt samples once too, and the token is thrown away.
        self.stop_len = len(self.tokens) + max(1, params.max_tokens)
        self.position_offset = params.positions.offset(len(self.tokens))
        if switch := params.positions.next_switch(len(self.tokens)):
            self.stop_len = min(self.stop_len, switch)
        self._pause_len = sys.maxsize
        self.max_len = self.stop_len  # nothing is planned past it: the stop, or an earlier pause
        self.num_computed_tokens = 0  # whose keys and values are in the KV cache
        self.num_pending_tokens = 0
        self.awaits_mask = False  # its last token is not computed until its grammar has answered
        self.unverified: Draft | None = None  # a draft whose next sample waits for that answer
        self.epoch = 0  # rises at each `reset`; results planned in an earlier epoch are dropped
        self.num_published_blocks = 0  # those already offered to the prefix cache
        self._cache_root = params.cache_root(len(self.tokens))
        self._hashes = hashes

    @property
    def num_tokens_to_compute(self) -> int:
        """The tokens that still need a forward pass. The answer's last token needs none."""
        num_tokens = len(self.tokens)
        if num_tokens == self.max_len:
            return 0
        return num_tokens - self.num_computed_tokens - self.awaits_mask

    @property
    def num_confirmed_tokens(self) -> int:
        """All tokens but the pending ones."""
        return len(self.tokens) - self.num_pending_tokens

    @property
    def is_prefilling(self) -> bool:
        """Whether any token before the last is still to be computed."""
        return self.num_computed_tokens < len(self.tokens) - 1

    def block_hashes(self, block_size: int) -> list[bytes]:
        """The prefix cache's key for each full block of confirmed tokens."""
        num_tokens = self.num_confirmed_tokens
        return extend_hashes(self._hashes, self.tokens, num_tokens, block_size, self._cache_root)

    def copy(self) -> "Sequence":
        """A sequence with the same tokens and blocks. The caller counts the blocks as shared."""
        twin = copy.copy(self)
        twin.tokens = self.tokens[:]
        twin.block_table = self.block_table[:]
        twin._hashes = self._hashes[:]
        twin.is_on_worker = False
        twin.parent = self
        return twin

    def become_choice(self, choice: int) -> None:
        """Makes a fork into another choice of the request, with random numbers of its own."""
        self.choice = choice
        self.draws = Draws(self.draws.seed, choice)

    def continued(self, choice: int, tokens: Iterable[int]) -> "Sequence":
        """One choice of this prompt, with no blocks, after the tokens that it has given."""
        twin = self.copy()
        twin.parent = None
        twin.become_choice(choice)
        twin.tokens.extend(tokens)
        return twin

    def pause_at(self, length: int) -> None:
        """Has the planner stop at that length, until this is called with a greater one."""
        self._pause_len = length
        self.max_len = min(self.stop_len, length)

    def stop_at(self, length: int) -> None:
        self.stop_len = length
        self.pause_at(self._pause_len)

    def switch_to_long_rope(self, params: Params, stop_len: int) -> None:
        self.position_offset = params.positions.offset(len(self.tokens))
        self.stop_at(stop_len)
        self._cache_root = params.cache_root(len(self.tokens))
        self._hashes = []

    def note_table_sent(self) -> None:
        self.is_on_worker = True
        self.parent = None

    def skip_to(self, position: int) -> None:
        """Counts the tokens before `position` as computed: cached, shared or swapped in."""
        self.num_computed_tokens = position

    def advance(self, count: int) -> int:
        """Counts `count` more tokens as computed by the step being planned. Returns the total."""
        self.num_computed_tokens += count
        return self.num_computed_tokens

    def add_pending_token(self, sample_index: int) -> None:
        """Appends a placeholder for the token that a sample of the step being planned will give."""
        self.tokens.append(wire.pending_token(sample_index))
        self.num_pending_tokens += 1

    def add_forced_token(self, token: int) -> None:
        """Appends a known token, which the step being planned computes. It is pending till then."""
        self.tokens.append(token)
        self.num_pending_tokens += 1
        self.num_computed_tokens += 1

    def add_draft_token(self, token: int) -> None:
        """Guesses the newest pending token, so that the step being planned can compute it."""
        self.tokens[-1] = token
        self.num_computed_tokens += 1

    def roll_back(self) -> None:
        """Drops what is left of a draft. The last confirmed token is then the next to compute."""
        del self.tokens[self.num_confirmed_tokens :]
        self.num_pending_tokens = 0
        self.num_computed_tokens = len(self.tokens) - 1

    def confirm_token(self, token: int) -> int:
        """Replaces the oldest pending token. Returns the number of confirmed tokens."""
        index = len(self.tokens) - self.num_pending_tokens
        self.tokens[index] = token
        self.num_pending_tokens -= 1
        return index + 1

    def reset(self) -> None:
        """Keeps only the confirmed tokens, from which any worker can recompute the rest."""
        del self.tokens[self.num_confirmed_tokens :]
        del self.block_table[:]
        self.num_computed_tokens = 0
        self.num_pending_tokens = 0
        self.num_published_blocks = 0
        self.is_on_worker = False
        self.parent = None
        self.unverified = None
        self.epoch += 1
