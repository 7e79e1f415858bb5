"""The most demanding steps that a worker can be sent, to measure memory and compile kernels."""

import numpy as np

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Assignment, NewBlockTable, NewLogitEdits, Step

_MAX_TOP_LOGPROBS = 20


def heaviest_steps(assignment: Assignment, token_budget: int, max_len: int) -> list[Step]:
    """A full batch of prompts, a full batch of decodes, and a step that releases their sequences.

    Every sequence has a bias, a penalty, a mask and logprobs. They use only block 0.
    """
    count = min(assignment.max_num_seqs, token_budget)
    length = min(-(-token_budget // count), max_len)
    release = Step(released=np.arange(count, dtype=np.int32).tobytes())
    return [_step(assignment, count, length), _step(assignment, count, 1), release]


def _step(assignment: Assignment, count: int, length: int) -> Step:
    top = min(_MAX_TOP_LOGPROBS, assignment.model.vocab_size)
    ids = np.arange(count, dtype=np.int32)
    samples = [wire.Sample(i * length, i, 1.0, 0, 0.9, 0.0, 0.5, top) for i in range(count)]
    lengths = np.full(count, length, np.int32).tobytes()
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
    return Step(
        released=ids.tobytes(),
        new_tables=[NewBlockTable(sequence_id=i) for i in range(count)],
        new_logit_edits=edits,
        sequence_ids=ids.tobytes(),
        token_ids=zero * count * length,
        query_lens=lengths,
        context_lens=lengths,
        written_blocks=zero * count * -(-length // assignment.block_size),
        samples=np.array(samples, wire.SAMPLE).tobytes(),
        masked_samples=ids.repeat(2).tobytes(),
        masks=b"\xff" * 4 * count * wire.mask_words(assignment.model.vocab_size),
    )
