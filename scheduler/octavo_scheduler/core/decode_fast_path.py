"""The fast path for most of a step: single sequences that only need their next token.

It adds exactly what the planner's general path would add, in one loop with few calls, and a test
compares the two byte for byte. A request takes it only while its `uses_fast_path` is set, so a
feature that changes what a decode adds to a step must leave that unset, or be added here too.
"""

from itertools import repeat

from octavo_scheduler.core.decoding.sampling import pack_sample
from octavo_scheduler.core.kv.block_manager import BlockManager
from octavo_scheduler.core.sequence_group import SequenceGroup
from octavo_scheduler.core.step import Chunk, Step


def add_decodes(step: Step, groups: list[SequenceGroup], block_manager: BlockManager) -> int:
    """Adds a token of each group, up to the first that needs the general path.

    Returns how many groups it has dealt with. None needs a copy on write, because only siblings
    share a block that is not yet full.
    """
    block_size = step.block_size
    stride = block_manager.num_groups  # of a block table
    windows = block_manager.windows
    first_row = row = step.num_tokens
    num_done = 0
    for group in groups:
        if not group.uses_fast_path:
            break
        (sequence,) = group.sequences
        length = len(sequence.tokens)
        if length < sequence.max_len:  # or else its last token has been sampled
            table = sequence.block_table
            if windows:
                windows.slide(sequence)
            is_full = length * stride > len(table) * block_size
            if is_full and not block_manager.try_extend(sequence):
                break  # it needs a preemption
            owner = group, sequence, sequence.epoch
            if length % block_size == 0:
                step.chunks.append(Chunk(owner, length))
            step.token_ids.append(sequence.tokens[-1])
            step.context_lens.append(sequence.advance(1))
            step.sequence_ids.append(sequence.id)
            step.written_blocks += table[-stride:]
            step.samples.append(pack_sample(group.params.sampling, sequence, row))
            sequence.add_pending_token(len(step.sampled))
            step.sampled.append(owner)
            row += 1
        num_done += 1
    step.query_lens.extend(repeat(1, row - first_row))
    return num_done
