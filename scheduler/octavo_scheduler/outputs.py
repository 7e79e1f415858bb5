"""What the core reports."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

Logprobs = list[tuple[int, float]]  # (token, logprob): the token in question, then the best few


class Finish(enum.Enum):
    STOP = enum.auto()
    LENGTH = enum.auto()


@dataclass(slots=True)  # quicker to make than a NamedTuple
class Token:
    key: str
    choice: int
    token_id: int
    logprobs: Logprobs | None
    finish: Finish | None
    beam_score: float | None = None  # on a beam's last token


class PromptLogprobs(NamedTuple):
    """For the next few prompt tokens, from the second on."""

    key: str
    entries: list[Logprobs]


class Failure(NamedTuple):
    """The logits were not finite. The request has ended."""

    key: str


Event = Token | PromptLogprobs | Failure
