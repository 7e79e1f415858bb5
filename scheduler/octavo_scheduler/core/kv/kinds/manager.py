"""What the block manager asks of each KV group."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from octavo_common.integers import cdiv
from octavo_scheduler.core.kv.block_pool import BlockPool
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.request.block_table import NO_BLOCK, BlockTable
from octavo_scheduler.core.request.state import Sequence

Entry = tuple[list[int], int]  # one group's list in a block table, and an index in that list


class Start(NamedTuple):
    """Where one sequence's prefill would start."""

    sequence: Sequence
    hashes: list[bytes]  # of the blocks before the one that holds its last token
    hits: BlockTable  # its first blocks, from the prefix cache
    num_skipped: int  # the hits, and then the blocks that an earlier sibling will compute


class Prefill(NamedTuple):
    """How a request's sequences would be computed, if the request were admitted now."""

    starts: list[Start]
    writers: dict[bytes, Sequence]  # by hash, the first sibling that needs each uncached block
    awaited: list[bytes]  # the hashes among those that another request has promised
    is_swapped: bool  # whether the blocks will be copied from swap space instead


class GroupManager(ABC):
    """Manages one KV group's list in every block table of a worker.

    The methods that are not abstract suit any kind that keeps one block for each `block_size`
    positions, and that never changes a full block.
    """

    # Whether the group keeps every block of a running sequence. Any prefix of a hit is then a hit.
    keeps_all: ClassVar[bool]

    def __init__(self, group: int, pool: BlockPool, limits: Limits) -> None:
        self._group = group
        self._spec = limits.kv_groups[group]
        self._pool = pool
        self._block_size = limits.block_size
        self._token_budget = limits.max_num_batched_tokens
        self._is_caching = limits.prefix_caching
        self._suffix = bytes([group]) if group else b""  # so that one group needs no new keys

    @abstractmethod
    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        """The most blocks, up to `limit`, that the cache lets this group skip."""

    @abstractmethod
    def blocks_needed(self, prefill: Prefill) -> int:
        """The free blocks that the prefill needs, beside its hits and its awaited blocks."""

    @abstractmethod
    def allocate(self, prefill: Prefill) -> None:
        """Extends each sequence's list from its hits to its last token."""

    @abstractmethod
    def next_chunk(self, sequence: Sequence) -> range:
        """The indexes that may lack a block of the sequence's own before its next chunk."""

    def release_behind(self, sequence: Sequence) -> None:  # noqa: B027
        """Frees the blocks that no later token of the sequence reads."""

    def cached_blocks(self, hashes: list[bytes], count: int) -> list[int]:
        """The group's list for a hit of `count` blocks. The caller must share the blocks."""
        first = self._spec.first_block(count * self._block_size, self._block_size)
        found = map(self._pool.block_by_hash.__getitem__, self._keys(hashes[first:count]))
        return [NO_BLOCK] * first + list(found)

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Puts the sequence's blocks at a range of indexes into the prefix cache."""
        if self._is_caching:
            keys = self._keys(sequence.block_hashes(self._block_size)[start:end])
            self._pool.set_hashes(self._blocks(sequence)[start:end], keys)

    def plan_growth(self, sequences: list[Sequence]) -> list[Entry]:
        """The entries that need a new block before the sequences' next chunks.

        A missing block needs one. So does a shared block that the last token will be written to
        (copy on write), except for its last holder.
        """
        entries = []
        num_copies: dict[int, int] = {}
        for sequence in sequences:
            self.release_behind(sequence)
            blocks = self._blocks(sequence)
            if len(blocks) * self._block_size < sequence.length:
                blocks.append(NO_BLOCK)
            elif (last := blocks[-1]) != NO_BLOCK and self._pool.ref_counts[last] > 1:
                num_copies[last] = num_copies.get(last, 0) + 1
                if num_copies[last] < self._pool.ref_counts[last]:
                    entries.append((blocks, len(blocks) - 1))
            for index in self.next_chunk(sequence):
                if blocks[index] == NO_BLOCK:
                    entries.append((blocks, index))
        return entries

    def fork(self, parent: Sequence) -> list[int]:
        """The list for a copy of the sequence, which shares all of the parent's blocks."""
        self._pool.share(self._blocks(parent))
        return self._blocks(parent)[:]

    def roll_back(self, sequence: Sequence) -> None:
        """Frees the blocks past the sequence's computed tokens, whose number has just fallen."""
        blocks = self._blocks(sequence)
        kept = cdiv(sequence.num_computed, self._block_size)
        self._pool.free(reversed(blocks[kept:]))
        del blocks[kept:]

    def _blocks(self, sequence: Sequence) -> list[int]:
        return sequence.block_table.groups[self._group]

    def _keys(self, hashes: Iterable[bytes]) -> Iterable[bytes]:
        """The keys under which this group's blocks are cached."""
        return (each + self._suffix for each in hashes) if self._suffix else hashes
