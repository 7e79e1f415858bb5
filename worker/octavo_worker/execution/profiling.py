"""The most demanding steps that a worker can be sent, to measure memory and compile kernels."""

import numpy as np

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Assignment, Step

_MOST_TOP_LOGPROBS = 20


def heaviest_steps(assignment: Assignment, token_budget: int) -> list[Step]:
    """Full batches of prompts and of decodes, sampled with logprobs. They use only block 0."""
    count = min(assignment.max_num_seqs, token_budget)
    length = min(-(-token_budget // count), assignment.model.max_len)
    return [_step(assignment, count, each) for each in (length, 1)]


def _step(assignment: Assignment, count: int, length: int) -> Step:
    top = min(_MOST_TOP_LOGPROBS, assignment.model.vocab_size)
    samples = [wire.Sample(row * length, 1.0, 0, 0.9, 0.0, 0.5, top) for row in range(count)]
    lengths = np.full(count, length, np.int32).tobytes()
    return Step(
        token_ids=bytes(4 * count * length),
        query_lens=lengths,
        context_lens=lengths,
        block_tables=bytes(4 * count * -(-length // assignment.block_size)),
        samples=np.array(samples, wire.SAMPLE).tobytes(),
    )
