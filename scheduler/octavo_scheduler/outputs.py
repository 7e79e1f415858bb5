"""What the core reports: tokens, and events such as a failure or the need for a mask."""

import enum
import struct
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from octavo_scheduler.transitions import Transition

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


NO_DETAILS = TokenDetails()


@dataclass(slots=True)
class PromptLogprobs:
    """The logprobs of the next few prompt tokens. The prompt's first token has none."""

    request_id: str
    entries: list[Logprobs]


@dataclass(slots=True)
class Failure:
    """The end of one choice, or of the whole request if `choice` is None.

    The other choices go on, because a stop string may already have ended the failed choice.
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


@dataclass(slots=True)
class Finished:
    """A request will have no more outputs."""

    request_id: str


Event = Transition | PromptLogprobs | Failure | MaskWanted | Finished


class CoreOutputs:
    """What the core has to report. The tokens are arrays, and they come before the events."""

    __slots__ = ("details", "events", "streams", "token_ids")

    def __init__(self) -> None:
        self.streams = array("i")  # for each token, its choice's number in `RequestState.streams`
        self.token_ids = array("i")
        self.details: dict[int, TokenDetails] = {}  # by the token's index, if it has any
        self.events: list[Event] = []

    def __bool__(self) -> bool:
        return bool(self.token_ids or self.events)

    def add_tokens(self, streams: bytes, token_ids: list[int]) -> None:
        self.streams.frombytes(streams)
        self.token_ids.fromlist(token_ids)

    def add_token(self, stream: int, token_id: int, details: TokenDetails) -> None:
        if any(details):
            self.details[len(self.token_ids)] = details
        self.streams.append(stream)
        self.token_ids.append(token_id)

    def take(self) -> "CoreOutputs":
        """Returns all that has been reported so far, and starts afresh."""
        taken = CoreOutputs()
        taken.streams, self.streams = self.streams, taken.streams
        taken.token_ids, self.token_ids = self.token_ids, taken.token_ids
        taken.details, self.details = self.details, taken.details
        taken.events, self.events = self.events, taken.events
        return taken
