"""The parts of the worker protocol that worker.proto cannot express: its packed records."""

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo_common.integers import cdiv

PROTOCOL_VERSION = 14

NO_LOGPROBS = -1
NO_TOKEN = -1  # the result of a sample whose logits were not finite
NO_MASK = -1  # in LateMasks
MAX_MASK_WAIT_SECONDS = 0.02


class Sample(NamedTuple):
    """One token to choose. The sampling kernels read these records as the scheduler packed them.

    Filters apply in order, and keep ties. A filter's default must turn it off.
    """

    row: int = 0  # the index, among the step's tokens, of the one whose logits are sampled
    sequence_id: int = 0  # of the sequence that the token will extend
    temperature: float = 0  # 0 is greedy, and ties then go to the lowest id
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    draw: float = 0  # uniform in [0, 1): the point of the CDF, in id order, that picks the token
    top_logprobs: int = NO_LOGPROBS


class Score(NamedTuple):
    """One prompt token whose logprob is wanted."""

    row: int  # the index, among the step's tokens, of the one before it
    token: int
    top_logprobs: int


class DraftChunk(NamedTuple):
    """Tokens of one sequence for the draft model to compute, and how many to draft after them."""

    sequence_id: int
    query_len: int
    context_len: int
    first_sample: int  # the step's sample whose settings and draw give the first drafted token
    depth: int  # 0 if the draft model only catches up


def _type_codes(record: type[tuple[Any, ...]]) -> dict[str, str]:
    """Each field's code for int32 or float32, which `struct` and numpy both understand."""
    return {name: {int: "i", float: "f"}[kind] for name, kind in record.__annotations__.items()}


def dtype_of(record: type[tuple[Any, ...]]) -> np.dtype[np.void]:
    """The packed layout of a NamedTuple of ints and floats."""
    return np.dtype([(name, f"<{code}") for name, code in _type_codes(record).items()])


SAMPLE = dtype_of(Sample)
SCORE = dtype_of(Score)
DRAFT_CHUNK = dtype_of(DraftChunk)
SAMPLE_STRUCT = struct.Struct("<" + "".join(_type_codes(Sample).values()))
SAMPLE_WORDS = len(Sample._fields)


def pack_samples(samples: Iterable[Sample]) -> bytes:
    return b"".join([SAMPLE_STRUCT.pack(*sample) for sample in samples])


def pending_token(sample_index: int) -> int:
    """The placeholder for the token that this sample of the previous step chose."""
    return -1 - sample_index


def max_samples(max_num_seqs: int) -> int:
    """The most samples in a step, with those of drafts. It bounds the memory of their logits."""
    return max(max_num_seqs, 64)


def mask_wait_seconds(forward_seconds: float, num_missing: int, num_samples: int) -> float:
    """How long a worker waits, after its forward pass, while `num_missing` masks have not come.

    A skipped sample costs its sequence two steps, and waiting costs every other sequence the wait.
    The worker gives up when the two costs are equal.
    """
    break_even = 2 * forward_seconds * num_missing / max(1, num_samples - num_missing)
    return min(break_even, MAX_MASK_WAIT_SECONDS)


def ints(data: bytes) -> NDArray[np.int32]:
    return np.frombuffer(data, "<i4")


def records(data: bytes, dtype: np.dtype[np.void]) -> list[tuple[Any, ...]]:
    return list(np.frombuffer(data, dtype).tolist())


def floats(data: bytes) -> NDArray[np.float32]:
    return np.frombuffer(data, "<f4")


def mask_words(vocab_size: int) -> int:
    """The int32 words in a token mask. Token `t` is bit `t % 32` of word `t // 32`."""
    return cdiv(vocab_size, 32)
