"""KV groups: which layers share a block, and how many blocks a sequence then needs.

All blocks have one size and come from one pool. A block holds one group's layers, and a sequence
has a table for each group. A group with a sliding window gives back the blocks behind it.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

_MAX_GROUPS_OF_A_KIND = 7  # each is one more table in every step
_MAX_LEN = 2**31


def group_layers(windows: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """From each layer's window, or 0 for none, gives each group's window and each layer's group.

    A group is about as large as the rarest kind of layer, so that little of a block is padding.
    Those of full attention come first.
    """
    kinds = {w: [i for i, own in enumerate(windows) if own == w] for w in sorted(set(windows))}
    counts = [len(layers) for layers in kinds.values()]
    size = max(min(counts), -(-max(counts) // _MAX_GROUPS_OF_A_KIND))
    groups = [each[i : i + size] for each in kinds.values() for i in range(0, len(each), size)]
    group_of = {layer: group for group, layers in enumerate(groups) for layer in layers}
    return tuple(windows[each[0]] for each in groups), tuple(
        map(group_of.__getitem__, sorted(group_of))
    )


def first_in_window(position: int, window: int, block_size: int) -> int:
    """The index of the first block that a token at that position attends to."""
    return max(0, position + 1 - window) // block_size if window else 0


class KVLayout(NamedTuple):
    """What decides how many of a worker's blocks a request needs."""

    windows: tuple[int, ...]  # of each group; 0 for none
    block_size: int
    token_budget: int  # of a step

    def blocks_needed(self, length: int, width: int = 1, prompt_len: int = 1) -> int:
        """The most that `width` sequences hold on the way to `length`, if they share a prompt."""
        count = -(-length // self.block_size)
        shared = min(count, (prompt_len - 1) // self.block_size)
        full = shared + width * (count - shared)
        return sum([min(full, width * self.span(w)) if w else full for w in self.windows])

    def span(self, window: int) -> int:
        """The most blocks that a window and one step's tokens can touch."""
        return -(-(window + self.token_budget - 1) // self.block_size) + 1

    def max_len(self, num_blocks: int, width: int = 1, prompt_len: int = 1) -> int:
        """How long those sequences can grow in that many blocks."""
        lengths = range(self.block_size, _MAX_LEN, self.block_size)
        return self.block_size * bisect_right(
            lengths, num_blocks, key=lambda length: self.blocks_needed(length, width, prompt_len)
        )
