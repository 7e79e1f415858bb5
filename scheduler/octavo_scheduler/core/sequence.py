"""One growing list of tokens, and how much of it a worker has computed."""

from array import array
from collections.abc import Iterable

from octavo_common import wire
from octavo_scheduler.core.events import Finish
from octavo_scheduler.core.params import Params


class Sequence:
    def __init__(self, key: str, prompt: Iterable[int], params: Params, rank: int) -> None:
        self.key, self.params = key, params
        self.rank = rank  # lower goes first, and is preempted last
        # Arrays, because each step sends them as bytes.
        self.tokens = array("i", prompt)
        self.block_table = array("i")
        self.num_prompt_tokens = len(self.tokens)
        self.max_len = self.num_prompt_tokens + params.max_tokens
        # These two look ahead: they count the steps in flight as if they had run.
        self.num_computed_tokens = 0
        self.num_pending_tokens = 0  # at the end of `tokens`, sampled but not yet reported
        # Rises whenever the blocks are given up, which voids the results still in flight.
        self.epoch = 0

    @property
    def num_tokens_to_compute(self) -> int:
        """None once the last token is in flight: nothing will be sampled after it."""
        num_tokens = len(self.tokens)
        return num_tokens - self.num_computed_tokens if num_tokens < self.max_len else 0

    def expect_token(self, sample: int) -> None:
        self.tokens.append(wire.pending_token(sample))
        self.num_pending_tokens += 1

    def confirm_token(self, token: int) -> Finish | None:
        position = len(self.tokens) - self.num_pending_tokens
        self.tokens[position] = token
        self.num_pending_tokens -= 1
        if token == wire.NO_TOKEN:
            return Finish.FAILED
        if token in self.params.stop_ids:
            return Finish.STOP
        return Finish.LENGTH if position + 1 == self.max_len else None

    def forget_progress(self) -> None:
        """Keeps only the confirmed tokens, from which any worker can recompute the rest."""
        del self.tokens[len(self.tokens) - self.num_pending_tokens :]
        del self.block_table[:]
        self.num_computed_tokens = self.num_pending_tokens = 0
        self.epoch += 1
