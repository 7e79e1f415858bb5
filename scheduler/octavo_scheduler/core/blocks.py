"""The KV blocks of one worker."""

from collections.abc import Iterable


class BlockPool:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self.references = [0] * num_blocks
        # A stack, so that a light load stays within memory that the worker has already touched.
        self._free = list(reversed(range(num_blocks)))

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_used(self) -> int:
        return self.num_blocks - self.num_free

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def take(self) -> int:
        block = self._free.pop()
        self.references[block] = 1
        return block

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.references[block] -= 1
            if not self.references[block]:
                self._free.append(block)
