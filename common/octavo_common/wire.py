"""The parts of the worker protocol that protos/octavo/worker cannot say."""

import struct
from typing import Any, NamedTuple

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


def _formats(record: type[tuple[Any, ...]]) -> dict[str, str]:
    """Each field's code, which `struct` and numpy both understand: int32 or float32."""
    return {name: {int: "i", float: "f"}[kind] for name, kind in record.__annotations__.items()}


def _dtype(record: type[tuple[Any, ...]]) -> np.dtype[np.void]:
    return np.dtype([(name, f"<{code}") for name, code in _formats(record).items()])


SAMPLE = _dtype(Sample)
SCORE = _dtype(Score)
SAMPLE_STRUCT = struct.Struct("<" + "".join(_formats(Sample).values()))


def pending_token(sample: int) -> int:
    """Stands for what the previous step's `sample` chose."""
    return -1 - sample


def ints(data: bytes) -> NDArray[np.int32]:
    return np.frombuffer(data, "<i4")


def floats(data: bytes) -> NDArray[np.float32]:
    return np.frombuffer(data, "<f4")
