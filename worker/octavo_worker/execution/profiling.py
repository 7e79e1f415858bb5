"""The most demanding steps that a worker can be sent, to measure memory and compile kernels."""

import numpy as np

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Assignment, NewBlockTable, NewLogitEdits, Step

_MAX_TOP_LOGPROBS = 20


def heaviest_steps(
    assignment: Assignment, token_budget: int, max_len: int, num_groups: int
) -> list[Step]:
    """A full batch of prompts, a full batch of decodes, and a step that releases their sequences.

    Every sequence has a bias, a penalty, a mask and logprobs.
    """
    count = min(assignment.max_num_seqs, token_budget)
    length = min(-(-token_budget // count), max_len)
    release = Step(released=np.arange(count, dtype=np.int32).tobytes())
    return [*(_step(assignment, count, each, num_groups) for each in (length, 1)), release]


def plain_step(count: int, length: int, block_size: int, num_groups: int) -> Step:
    """The first `length` tokens of `count` new sequences, with no sample. They use only block 0."""
    lengths = np.full(count, length, np.int32).tobytes()
    return Step(
        new_tables=[NewBlockTable(sequence_id=i) for i in range(count)],
        sequence_ids=np.arange(count, dtype=np.int32).tobytes(),
        token_ids=bytes(4 * count * length),
        query_lens=lengths,
        context_lens=lengths,
        written_blocks=bytes(4 * count * num_groups * -(-length // block_size)),
    )


def _step(assignment: Assignment, count: int, length: int, num_groups: int) -> Step:
    top = min(_MAX_TOP_LOGPROBS, assignment.model.vocab_size)
    ids = np.arange(count, dtype=np.int32)
    samples = [wire.Sample(i * length, i, 1.0, 0, 0.9, 0.0, 0.5, top) for i in range(count)]
    zero = bytes(4)
    edits = [
        NewLogitEdits(
            sequence_ids=sequence_id.tobytes(),
            bias_ids=zero,
            bias_values=zero,
            prompt=zero,
            outputs=[zero],
            repetition_penalty=1.1,
        )
        for sequence_id in ids
    ]
    step = Step(
        released=ids.tobytes(),
        new_logit_edits=edits,
        samples=np.array(samples, wire.SAMPLE).tobytes(),
        masked_samples=ids.repeat(2).tobytes(),
        masks=b"\xff" * 4 * count * wire.mask_words(assignment.model.vocab_size),
    )
    step.MergeFrom(plain_step(count, length, assignment.block_size, num_groups))
    return step
