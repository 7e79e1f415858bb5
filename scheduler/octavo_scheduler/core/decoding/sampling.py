"""What a worker is told about choosing one token."""

import hashlib
import math
import struct
from array import array
from functools import lru_cache

from octavo_common import wire
from octavo_common.protos.worker_pb2 import LogitEdit
from octavo_scheduler.core.sequence import Sequence
from octavo_scheduler.core.sequence_group import SequenceGroup
from octavo_scheduler.params import SamplingParams


def draw(seed: int, choice: int, position: int) -> float:
    """A uniform number in [0, 1). Being a pure function, it survives preemption and migration."""
    return (_random_words(seed, choice, position >> 4)[position & 15] >> 8) / 2**24


@lru_cache(1 << 14)
def _random_words(seed: int, choice: int, index: int) -> "array[int]":
    return array("I", hashlib.blake2b(struct.pack("<3q", seed, choice, index)).digest())


def pack_sample(
    values: SamplingParams,
    sequence: Sequence,
    token_index: int,
    top_logprobs: int = wire.NO_LOGPROBS,
) -> bytes:
    """A packed `wire.Sample`."""
    return wire.SAMPLE_STRUCT.pack(
        token_index,
        values.temperature,
        values.top_k,
        values.top_p,
        values.min_p,
        draw(values.seed, sequence.choice, len(sequence.tokens)) if values.temperature else 0.0,
        top_logprobs,
    )


def is_past_edits(group: SequenceGroup, sequence: Sequence) -> bool:
    """Whether `logit_edit` will never again have anything for it."""
    params, length = group.params, sequence.num_confirmed_tokens - len(group.prompt)
    bans_stops = params.stop_ids and length < params.min_tokens
    return not (bans_stops or params.sampling.logit_bias or params.sampling.has_penalty)


def logit_edit(group: SequenceGroup, sequence: Sequence, sample_index: int) -> LogitEdit | None:
    params, values = group.params, group.params.sampling
    bias = values.logit_bias
    if len(sequence.tokens) - len(group.prompt) < params.min_tokens:
        bias = {**bias, **dict.fromkeys(params.stop_ids, -math.inf)}
    if not bias and not values.has_penalty:
        return None
    return LogitEdit(
        sample=sample_index,
        bias_ids=array("i", bias).tobytes(),
        bias_values=array("f", bias.values()).tobytes(),
        history=sequence.tokens.tobytes() if values.has_penalty else b"",
        num_prompt_tokens=len(group.prompt),
        presence_penalty=values.presence_penalty,
        frequency_penalty=values.frequency_penalty,
        repetition_penalty=values.repetition_penalty,
    )
