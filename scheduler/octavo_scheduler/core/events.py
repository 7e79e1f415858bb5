"""What the core reports."""

import enum
from typing import NamedTuple

Logprobs = list[tuple[int, float]]  # (token, logprob): the chosen token's, then the best few


class Finish(enum.Enum):
    STOP = enum.auto()
    LENGTH = enum.auto()
    FAILED = enum.auto()  # the logits were not finite, so there is no token


class Token(NamedTuple):
    key: str
    token_id: int
    logprobs: Logprobs | None
    finish: Finish | None
