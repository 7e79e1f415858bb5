"""The parts of the worker protocol that protos/octavo/worker cannot say."""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PROTOCOL_VERSION = 3

NO_LOGPROBS = -1
NO_TOKEN = -1  # sampled from logits that were not finite


class Sample(NamedTuple):
    """One token to choose."""

    token_index: int  # whose logits, among the step's tokens
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    draw: float  # all the randomness there is, in [0, 1)
    top_logprobs: int  # or NO_LOGPROBS


class Score(NamedTuple):
    """One known token whose logprob is wanted."""

    token_index: int  # of the token before it
    token: int
    top_logprobs: int


SAMPLE, SCORE = (
    np.dtype(
        [(name, "<i4" if kind is int else "<f4") for name, kind in row.__annotations__.items()]
    )
    for row in (Sample, Score)
)
pack_sample = struct.Struct("<ififffi").pack


def pending_token(sample: int) -> int:
    """Stands for what the previous step's `sample` chose."""
    return -1 - sample


def ints(data: bytes) -> NDArray[np.int32]:
    return np.frombuffer(data, "<i4")


def floats(data: bytes) -> NDArray[np.float32]:
    return np.frombuffer(data, "<f4")
