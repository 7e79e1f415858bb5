"""A request's settings, after validation and with every default filled in.

These dataclasses have no slots, because a frozen class with slots is pickled by slow Python code.
"""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from octavo_common import wire
from octavo_common.logprobs_mode import DEFAULT_MODE
from octavo_common.positions import PositionPolicy
from octavo_scheduler.teams import DEFAULT_TEAM
from octavo_scheduler.token_rules import TokenRules


class LogitBias(NamedTuple):
    """Token ids and their biases, packed as workers take them, since there may be very many."""

    ids: bytes = b""  # int32
    values: bytes = b""  # float32

    @classmethod
    def pack(cls, biases: Mapping[int, float]) -> Self:
        return cls(array("i", biases).tobytes(), array("f", biases.values()).tobytes())


@dataclass(frozen=True)
class SamplingParams:
    """How each token is chosen. The fields are those of `Sampling` in generation.proto."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: LogitBias = LogitBias()
    allowed_token_ids: bytes = b""  # int32

    @property
    def filters(self) -> dict[str, Any]:
        """The temperature and the filters, which are the fields that `wire.Sample` has too."""
        return {name: getattr(self, name) for name in wire.Sample._fields if hasattr(self, name)}

    @property
    def has_penalty(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True)
class BeamParams:
    """The settings of a beam search."""

    width: int
    num_candidates: int  # next tokens to consider for each beam: `width`, plus the stop ids
    length_penalty: float = 1.0
    early_stopping: bool = False


@dataclass(frozen=True)
class Grammar:
    """What constrains an answer: its form, its tool calls, and where its reasoning ends."""

    text: str  # as llguidance takes it
    field: str  # of the request, for an error to name
    end_id: int  # the token that ends an answer which nothing may follow


class AdapterChat(NamedTuple):
    """How an adapter chats, if its folder says so. Only front ends use it."""

    templates: tuple[tuple[str, str], ...] = ()  # each one's name and source
    end: str = ""  # the spelling of its end token


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter's weights. A request keeps them, whatever becomes of the adapter's name."""

    digest: str  # of its pieces
    # The data of each AdapterPiece. An adapter moves a piece at a time, so that no process stalls.
    pieces: tuple[bytes, ...] = field(default=(), repr=False, compare=False)
    chat: AdapterChat = field(default=AdapterChat(), repr=False, compare=False)

    @property
    def num_bytes(self) -> int:
        return sum(map(len, self.pieces))


@dataclass(frozen=True)
class Params:
    """Everything that the core needs to know of a request, beside its prompt."""

    max_tokens: int
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    sampling: SamplingParams = field(default_factory=SamplingParams)
    beam: BeamParams | None = None
    grammar: Grammar | None = None
    rules: TokenRules | None = None
    n: int = 1
    logprobs: bool = False
    prompt_logprobs: bool = False
    top_logprobs: int = 0
    logprob_token_ids: bytes = b""  # int32
    logprobs_mode: str = DEFAULT_MODE
    priority: int = 0  # lower goes first, within its team
    team: str = DEFAULT_TEAM
    cache_scope: str = ""  # the team's
    cache_salt: str = ""
    adapter: Adapter | None = None  # a front end gives only its digest
    positions: PositionPolicy = PositionPolicy()  # the model's

    def cache_root(self, length: int) -> str:
        """All that two sequences must have in common, beside their tokens, to share blocks."""
        digest = self.adapter.digest if self.adapter else ""
        return f"{digest} {self.positions.offset(length)} {self.cache_scope!r} {self.cache_salt}"

    @property
    def sampled_top_logprobs(self) -> int:
        """How many of the likeliest tokens each sample must list, or `wire.NO_LOGPROBS`."""
        if self.beam:
            return max(self.beam.num_candidates, self.top_logprobs)
        return self.top_logprobs if self.logprobs else wire.NO_LOGPROBS

    @property
    def width(self) -> int:
        """The most sequences that the request has at once."""
        return self.beam.width if self.beam else self.n
