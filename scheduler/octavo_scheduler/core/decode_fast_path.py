"""A short cut for what most of a step is: lone sequences that take their next token.

It adds just what the planner's general path would add, in one loop with almost no calls, and hands
back at the first request that needs anything more.
"""

from itertools import repeat

from octavo_common import wire
from octavo_scheduler.core.decoding import sampling
from octavo_scheduler.core.kv.block_pool import BlockPool
from octavo_scheduler.core.sequence_group import SequenceGroup
from octavo_scheduler.core.step import Chunk, Step


def add_decodes(step: Step, groups: list[SequenceGroup], pool: BlockPool, block_size: int) -> int:
    """Deals with some of the first `groups`, at a token each at most, and says how many."""
    first_row = row = step.num_tokens
    pending, num_done = wire.pending_token(len(step.samples)), 0
    for group in groups:
        if not group.uses_fast_path:
            break
        (sequence,) = group.sequences
        tokens, table = sequence.tokens, sequence.block_table
        if (length := len(tokens)) < sequence.max_len:
            if length != sequence.num_computed_tokens + 1:
                break
            if length > len(table) * block_size:
                if not pool.num_free:
                    break
                table.append(pool.take())
            elif pool.references[table[-1]] > 1:
                break
            owner = group, sequence, sequence.epoch
            if length % block_size == 0:
                step.chunks.append(Chunk(owner, length))
            step.token_ids.append(tokens[-1])
            step.context_lens.append(length)
            step.block_tables += table
            step.samples.append(sampling.sample(group.params.sampling, sequence, row))
            step.sampled.append(owner)
            sequence.num_computed_tokens = length
            sequence.num_pending_tokens += 1
            tokens.append(pending)
            row, pending = row + 1, pending - 1
        num_done += 1
    step.query_lens.extend(repeat(1, row - first_row))
    return num_done
