"""What the core reports about a request: tokens, prompt logprobs, failures and masks to make."""

import enum
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

# One position's (token id, logprob) pairs: the token in question, then the likeliest tokens.
# They stay packed until a caller reads them, since Python objects would take 12 times the memory.
Logprobs = bytes
LOGPROB_PAIR = struct.Struct("<if")


def pack_logprobs(pairs: Iterable[tuple[int, float]]) -> Logprobs:
    return b"".join(LOGPROB_PAIR.pack(*pair) for pair in pairs)


def unpack_logprobs(logprobs: Logprobs) -> list[tuple[int, float]]:
    return list(LOGPROB_PAIR.iter_unpack(logprobs))


class FinishReason(enum.Enum):
    """Why a choice ended."""

    STOP = enum.auto()
    LENGTH = enum.auto()


class FailureReason(enum.Enum):
    """Why the core gave up on a choice or a request."""

    NON_FINITE_LOGITS = enum.auto()
    CRASHES_WORKERS = enum.auto()
    ADAPTER_DOES_NOT_FIT = enum.auto()


class TokenDetails(NamedTuple):
    """What a token may carry beside its id. Most tokens carry none of it."""

    logprobs: Logprobs = b""
    finish: FinishReason | None = None
    beam_score: float | None = None  # on a beam's last token
    num_drafted: int = 0  # on the first token of a step that verified a draft
    is_speculated: bool = False  # it follows an accepted draft token, and so took no step


@dataclass(slots=True)  # quicker to make than a NamedTuple
class Token:
    """One generated token of one choice."""

    request_id: str
    choice: int
    token_id: int
    logprobs: Logprobs  # empty unless the request asked for them
    finish: FinishReason | None
    beam_score: float | None = None  # on a beam's last token
    num_drafted: int = 0  # on the first token of a step that verified a draft
    is_speculated: bool = False  # it follows an accepted draft token, and so took no step


@dataclass(slots=True)
class PromptLogprobs:
    """The logprobs of the next few prompt tokens. The prompt's first token has none."""

    request_id: str
    entries: list[Logprobs]


@dataclass(slots=True)
class Failure:
    """The end of one choice, or of the whole request if `choice` is None.

    The other choices go on, because a stop string may turn out to have ended this one already.
    """

    request_id: str
    reason: FailureReason
    choice: int | None = None


@dataclass(slots=True)
class MaskWanted:
    """A constrained choice has sampled this token, and needs to know what may follow it."""

    request_id: str
    choice: int
    token_id: int


Output = Token | PromptLogprobs | Failure | MaskWanted
