"""A request, as the core sees it: sequences that are admitted and preempted together."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Protocol

from octavo_scheduler.core.kv.block_manager import BlockManager
from octavo_scheduler.core.kv.swap import Swapped
from octavo_scheduler.core.sequence import Sequence
from octavo_scheduler.outputs import Logprobs, Token
from octavo_scheduler.params import Params

SortKey = tuple[float, int]  # lower goes first, and is preempted last


class StepBuilder(Protocol):
    def add_sample(
        self, group: "SequenceGroup", sequence: Sequence, top_logprobs: int | None
    ) -> int:
        """Samples after the last token added to the step. Gives the sample's index."""


class SequenceGroup(ABC):
    def __init__(self, key: str, prompt: Iterable[int], params: Params, sort_key: SortKey) -> None:
        self.key, self.params, self.sort_key = key, params, sort_key
        # A request that only scores its prompt samples once too, and the token is thrown away.
        self.sequences = [Sequence(prompt, max(1, params.max_tokens), params.cache_salt)]
        self.prompt = self.sequences[0].tokens[:]
        self.fingerprint: str | None = None  # of the worker that last ran it
        self.strikes = (0, 0)  # see quarantine.py
        self.swapped: Swapped | None = None
        self.uses_fast_path = False  # from now on: one sequence, no logprobs and no logit edits
        # Each prompt token from here on still needs the logprob of the one after it.
        self.first_unscored = 0 if params.prompt_logprobs else len(self.prompt) - 1

    @property
    def has_run(self) -> bool:
        return self.fingerprint is not None

    @property
    def num_seq_slots(self) -> int:
        """The most sequences that it can have from now on."""
        return self.params.width

    @property
    def is_scored(self) -> bool:
        return self.first_unscored == len(self.prompt) - 1

    @property
    def max_len(self) -> int:
        return len(self.prompt) + self.params.max_tokens

    @property
    def max_cached_tokens(self) -> int:
        """The cache has no logits, so it is no use for tokens still to be scored."""
        return self.max_len if self.is_scored else self.first_unscored

    def positions_to_score(self, sequence: Sequence, start: int, end: int) -> range:
        if sequence is not self.sequences[0]:
            return range(0)
        return range(max(start, self.first_unscored), min(end, len(self.prompt) - 1))

    @abstractmethod
    def sample(self, sequence: Sequence, step: StepBuilder, block_manager: BlockManager) -> None:
        """Asks for what comes next: the step has just taken the sequence's last token."""

    @abstractmethod
    def receive(
        self, sequence: Sequence, token: int, logprobs: Logprobs | None, block_manager: BlockManager
    ) -> list[Token]:
        """Takes the answer to one sample. The request has ended when no sequence is left."""

    def end(self, sequence: Sequence, block_manager: BlockManager) -> None:
        self.sequences.remove(sequence)
        block_manager.release(sequence)

    def release(self, block_manager: BlockManager) -> None:
        for sequence in self.sequences:
            block_manager.release(sequence)

    def discard_swapped(self) -> None:
        if self.swapped:
            self.swapped.discard()
            self.swapped = None
