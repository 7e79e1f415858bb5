"""What a worker is told about choosing one token."""

import hashlib
import math
import struct
from array import array

from octavo_common import wire
from octavo_common.protos.worker_pb2 import LogitEdit
from octavo_scheduler.core.group import Group
from octavo_scheduler.core.sequence import Sequence


def draw(seed: int, choice: int, position: int) -> float:
    """A uniform number in [0, 1). Being a pure function, it survives preemption and migration."""
    digest = hashlib.blake2b(struct.pack("<3q", seed, choice, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def sample(
    group: Group, sequence: Sequence, token_index: int, top_logprobs: int | None
) -> wire.Sample:
    values = group.params.sampling
    return wire.Sample(
        token_index,
        values.temperature,
        values.top_k,
        values.top_p,
        values.min_p,
        draw(values.seed, sequence.choice, len(sequence.tokens)) if values.temperature else 0.0,
        wire.NO_LOGPROBS if top_logprobs is None else top_logprobs,
    )


def logit_edit(group: Group, sequence: Sequence, sample_index: int) -> LogitEdit | None:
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
