"""Steps that a worker runs as it starts, to measure its memory and to compile every kernel."""

import numpy as np

from octavo_common import wire
from octavo_common.integers import cdiv
from octavo_common.protos.worker_pb2 import Assignment, NewBlockTable, NewLogitEdits, Step
from octavo_worker.heads.sampler import SCORED_ROWS

_MAX_TOP_LOGPROBS = 20


def warm_up_steps(assignment: Assignment, max_len: int, num_groups: int) -> list[Step]:
    """The largest steps, the longest chunk and the smallest step, and then one that releases all.

    They use every option: biases, penalties, masks, logprobs, block copies and adapters.
    """
    budget = assignment.max_num_batched_tokens
    count = min(assignment.max_num_seqs, budget)
    shapes = [
        (count, min(cdiv(budget, count), max_len)),
        (count, 1),
        (1, min(budget, max_len)),
        (1, 1),
    ]
    release = Step(released=np.arange(count, dtype=np.int32).tobytes())
    return [*(_step(assignment, *shape, num_groups) for shape in shapes), release]


def prompt_step(count: int, length: int, block_size: int, num_groups: int) -> Step:
    """The first `length` tokens of `count` new sequences, with no sample. They use only block 0."""
    lengths = np.full(count, length, np.int32).tobytes()
    return Step(
        new_tables=[NewBlockTable(sequence_id=i) for i in range(count)],
        sequence_ids=np.arange(count, dtype=np.int32).tobytes(),
        token_ids=bytes(4 * count * length),
        query_lens=lengths,
        context_lens=lengths,
        written_blocks=bytes(4 * count * num_groups * cdiv(length, block_size)),
    )


def _step(assignment: Assignment, count: int, length: int, num_groups: int) -> Step:
    top = min(_MAX_TOP_LOGPROBS, assignment.model.vocab_size)
    ids = np.arange(count, dtype=np.int32)
    sample = wire.Sample(temperature=1, top_p=0.9, draw=0.5, top_logprobs=top)
    scores = [wire.Score(row, 0, top) for row in range(min(count * length, SCORED_ROWS))]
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
        samples=wire.pack_samples(
            sample._replace(row=i * length, sequence_id=i) for i in range(count)
        ),
        scores=np.array(scores, wire.SCORE).tobytes(),
        copies=2 * zero,
        masked_samples=ids.repeat(2).tobytes(),
        masks=b"\xff" * 4 * count * wire.mask_words(assignment.model.vocab_size),
    )
    step.MergeFrom(prompt_step(count, length, assignment.block_size, num_groups))
    step.new_tables[0].adapter_slot = min(assignment.max_loras, 1)  # an empty slot
    return step
