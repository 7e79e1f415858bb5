"""What the core knows of a request, and of each of its sequences."""

import enum
from array import array
from collections import abc
from dataclasses import dataclass, field

from octavo_common import wire
from octavo_scheduler.block_hashes import extend_hashes
from octavo_scheduler.core.request.account import Account
from octavo_scheduler.core.request.block_table import BlockTable
from octavo_scheduler.core.request.draft import Draft
from octavo_scheduler.core.request.recurrent_state import RecurrentState
from octavo_scheduler.params import Params

SortKey = tuple[float, int]  # within a team, lower is admitted sooner, and preempted later

# The fields of `Sequence.progress`, which change with every token.
LENGTH, NUM_COMPUTED, INPUT_TOKEN, EPOCH = PROGRESS_FIELDS = range(4)
NO_EPOCH = -1


class Status(enum.Enum):
    """Where a request is in its life."""

    WAITING = enum.auto()  # in the queue, and has never run
    RUNNING = enum.auto()  # holds blocks on a worker
    PREEMPTED = enum.auto()  # in the queue again, after losing its blocks or its worker
    FINISHED = enum.auto()  # complete, failed or cancelled


@dataclass(eq=False, slots=True)
class RequestState:
    """One request. Its sequences are admitted and preempted together, on one worker."""

    id: str
    prompt: "array[int]"
    params: Params
    streams: abc.Sequence[int]  # the number under which each choice's tokens are reported
    account: Account  # its team's
    sort_key: SortKey
    sequences: list["Sequence"] = field(default_factory=list)
    status: Status = Status.WAITING
    has_forked: bool = False  # whether it has a sequence for each unfinished choice
    num_scored: int = 0  # the prompt logprobs computed so far
    worker_id: str | None = None  # of the worker that runs it, or has reserved room for it
    adapter_slot: int = 0  # on that worker
    fingerprint: str | None = None  # of the worker that last ran it

    @property
    def max_len(self) -> int:
        return len(self.prompt) + self.params.max_tokens

    @property
    def num_seq_slots(self) -> int:
        """Its share of `max_num_seqs`: the most sequences that it can have from now on."""
        return len(self.sequences) if self.has_forked else self.params.width

    @property
    def unscored(self) -> range:
        """The prompt positions whose logits must still give the next token's logprob."""
        return range(self.num_scored, len(self.prompt) - 1 if self.params.prompt_logprobs else 0)

    @property
    def max_cached_tokens(self) -> int:
        """How many tokens may come from the prefix cache, which has no logits to score with."""
        return self.num_scored if self.unscored else self.max_len

    @property
    def num_generated(self) -> int:
        """The confirmed tokens of its unfinished sequences, without the prompt."""
        return sum(len(sequence.tokens) - len(self.prompt) for sequence in self.sequences)


class Sequence:
    """A prompt and the tokens generated after it: one choice, or one beam.

    `tokens` holds the confirmed tokens. `length` and `num_computed` run ahead of the worker, and
    count the steps in flight as if they had run. So `length` includes pending tokens: samples whose
    results have not arrived, and any forced or drafted tokens before those samples. Appending to
    `tokens` confirms the oldest pending token.

    While the sequence runs, `progress` is a view of its row in the worker's `PersistentBatch`.
    Array operations there and the methods here thus change the same numbers.
    """

    __slots__ = (
        "__weakref__",
        "block_table",
        "cache_root",
        "choice",
        "draft",
        "has_sampled",
        "hashes",
        "id",
        "is_on_worker",
        "num_charged",
        "num_published",
        "parent",
        "position_offset",
        "progress",
        "request",
        "row",
        "state",
        "stop_len",
        "tokens",
    )  # fmt: skip

    def __init__(
        self, request: RequestState, choice: int, tokens: "array[int]", hashes: list[bytes]
    ) -> None:
        self.request = request
        self.choice = choice
        self.tokens = tokens
        self.hashes = hashes  # of some of its first blocks; see `block_hashes`
        self.num_charged = len(tokens)  # the tokens that its team's account has been charged for
        # No step takes it past `stop_len`: the answer's end, or a switch of the position policy.
        # A request that only scores its prompt samples once too, and that token is discarded.
        positions, prompt_len = request.params.positions, len(request.prompt)
        end = max(request.max_len, prompt_len + 1)
        self.stop_len = max(len(tokens), min(end, positions.next_switch(prompt_len) or end))
        self.position_offset = positions.offset(prompt_len)
        self.cache_root = request.params.cache_root(prompt_len)
        self.reset()

    def reset(self) -> None:
        """Keeps only the confirmed tokens, from which any worker can recompute the rest."""
        self.progress: array[int] | memoryview = array("i", (len(self.tokens), 0, 0, NO_EPOCH))
        self.id = self.row = -1  # its name on its worker, and its row in that worker's batch
        self.block_table = BlockTable()
        self.state: RecurrentState | None = None
        self.num_published = 0  # the blocks that have been offered to the prefix cache
        self.is_on_worker = False  # whether a step has sent the worker its block table
        self.has_sampled = False  # whether a step on this worker has been given a sample of it
        self.parent: Sequence | None = None  # what it was forked from, until its table is sent
        self.draft: Draft | None = None  # one that is in a step, or that is still being verified

    @property
    def length(self) -> int:
        return self.progress[LENGTH]

    @property
    def num_computed(self) -> int:
        """The tokens whose keys and values are in the KV cache."""
        return self.progress[NUM_COMPUTED]

    @num_computed.setter
    def num_computed(self, count: int) -> None:
        self.progress[NUM_COMPUTED] = count

    @property
    def state_position(self) -> int:
        """The tokens that its recurrent state has taken."""
        position = self.state.position if self.state else None
        return self.num_computed if position is None else position

    @property
    def num_pending(self) -> int:
        return self.progress[LENGTH] - len(self.tokens)

    @property
    def epoch(self) -> int:
        """Changes whenever its pending tokens are dropped, so that their results are ignored."""
        return self.progress[EPOCH]

    @property
    def is_running(self) -> bool:
        return self.row >= 0

    @property
    def is_prefilling(self) -> bool:
        """Whether any token before the last is still to be computed."""
        return self.progress[NUM_COMPUTED] < self.progress[LENGTH] - 1

    @property
    def last_token(self) -> int:
        """Its last token, or that token's placeholder while it is pending."""
        return self.progress[INPUT_TOKEN] if self.num_pending else self.tokens[-1]

    def block_hashes(self, block_size: int) -> list[bytes]:
        """The prefix cache's key for each full block of confirmed tokens."""
        return extend_hashes(
            self.hashes, self.tokens, len(self.tokens), block_size, self.cache_root
        )

    def add_pending(self, sample_index: int = 0) -> None:
        """Appends a placeholder for the token that a sample of the step being planned will give."""
        self.progress[LENGTH] += 1
        self.progress[INPUT_TOKEN] = wire.pending_token(sample_index)

    def drop_pending(self) -> None:
        """Makes the last confirmed token the next to compute."""
        if self.state:
            self.state.position = self.state_position
        self.progress[LENGTH] = len(self.tokens)
        self.progress[NUM_COMPUTED] = len(self.tokens) - 1
        self.draft = None
