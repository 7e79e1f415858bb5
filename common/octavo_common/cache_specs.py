"""What each layer keeps in the KV cache, and how many blocks a sequence therefore needs.

All blocks have one size and come from one pool. A KV group is a set of layers with equal specs, and
a block holds the state of one group. A sequence has one list of blocks for each group.

Recurrent layers are in no group. Their state takes a fixed number of blocks for each sequence.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, assert_never

from octavo_common.integers import cdiv
from octavo_common.protos import worker_pb2 as pb

_MAX_GROUPS_OF_A_SPEC = 10  # each group adds a block table to every step
_MAX_LEN = 2**31


@dataclass(frozen=True)
class CacheSpec(ABC):
    """The state that one layer keeps for a sequence."""

    @abstractmethod
    def first_block(self, position: int, block_size: int) -> int:
        """The index of the first block that the token at `position` reads."""

    @abstractmethod
    def max_blocks(self, block_size: int, token_budget: int) -> int:
        """The most blocks that a sequence of any length holds at once."""

    @abstractmethod
    def message(self) -> pb.CacheSpec:
        """The spec, as a worker sends it."""


@dataclass(frozen=True)
class FullAttention(CacheSpec):
    """A key and a value for every token."""

    def first_block(self, position: int, block_size: int) -> int:
        return 0

    def max_blocks(self, block_size: int, token_budget: int) -> int:
        return _MAX_LEN

    def message(self) -> pb.CacheSpec:
        return pb.CacheSpec(full_attention=pb.FullAttention())


@dataclass(frozen=True)
class SlidingWindow(CacheSpec):
    """A key and a value for each of the last `window` tokens."""

    window: int

    def first_block(self, position: int, block_size: int) -> int:
        return max(0, position + 1 - self.window) // block_size

    def max_blocks(self, block_size: int, token_budget: int) -> int:
        """Counts the blocks that the window and one step's tokens can touch."""
        return cdiv(self.window + token_budget - 1, block_size) + 1

    def message(self) -> pb.CacheSpec:
        return pb.CacheSpec(sliding_window=pb.SlidingWindow(window=self.window))


def from_message(message: pb.CacheSpec) -> CacheSpec:
    match kind := message.WhichOneof("kind"):
        case "full_attention" | None:
            return FullAttention()
        case "sliding_window":
            return SlidingWindow(message.sliding_window.window)
        case _:
            assert_never(kind)


def group_layers(
    specs: Sequence[CacheSpec], sizes: Sequence[int]
) -> tuple[tuple[CacheSpec, ...], tuple[int, ...]]:
    """Forms the KV groups. Returns each group's spec and each layer's group.

    `sizes` has what each layer keeps of a token. A group keeps about as much as all the layers of
    the smallest spec, so that little of a block is padding. Groups of full attention come first.
    """
    distinct = sorted(dict.fromkeys(specs), key=lambda spec: spec != FullAttention())
    by_spec = [[layer for layer, own in enumerate(specs) if own == spec] for spec in distinct]
    totals = [sum(sizes[layer] for layer in layers) for layers in by_spec]
    target = max(min(totals), cdiv(max(totals), _MAX_GROUPS_OF_A_SPEC))
    groups = []
    for layers, total in zip(by_spec, totals, strict=True):
        count = cdiv(target * len(layers), total)
        groups += [layers[i : i + count] for i in range(0, len(layers), count)]
    group_of = {layer: group for group, layers in enumerate(groups) for layer in layers}
    return tuple(specs[layers[0]] for layers in groups), tuple(
        map(group_of.__getitem__, range(len(specs)))
    )


class KVLayout(NamedTuple):
    """The settings that decide how many of a worker's blocks a request needs."""

    groups: tuple[CacheSpec, ...]
    block_size: int
    token_budget: int  # of a step
    state_blocks: int = 0  # of one sequence's recurrent state

    def blocks_needed(self, length: int, width: int = 1, prompt_len: int = 1) -> int:
        """The most blocks that `width` sequences with one prompt hold on their way to `length`."""
        count = cdiv(length, self.block_size)
        shared = min(count, (prompt_len - 1) // self.block_size)
        every_token = shared + width * (count - shared)
        limits = [spec.max_blocks(self.block_size, self.token_budget) for spec in self.groups]
        return sum([min(every_token, width * limit) for limit in limits], width * self.state_blocks)

    def max_len(self, num_blocks: int, width: int = 1, prompt_len: int = 1) -> int:
        """The length that `width` sequences with one prompt can reach in `num_blocks`."""
        lengths = range(self.block_size, _MAX_LEN, self.block_size)
        return self.block_size * bisect_right(
            lengths, num_blocks, key=lambda length: self.blocks_needed(length, width, prompt_len)
        )
