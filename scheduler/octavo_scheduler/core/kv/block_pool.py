"""A pool of KV blocks with reference counts."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block that has a name keeps its contents when released, until its room is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.references = [0] * num_blocks
        self.named: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}
        # A stack, so that a light load stays within memory that the worker has already touched.
        self._blank = list(reversed(range(num_blocks)))
        self._kept: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._kept)

    @property
    def num_used(self) -> int:
        return self.num_blocks - self.num_free

    def take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._kept.popitem(last=False)
            del self.named[self._names.pop(block)]
        self.references[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self.references[block]:
                del self._kept[block]
            self.references[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.references[block] -= 1
            if self.references[block]:
                continue
            if block in self._names:
                self._kept[block] = None
            else:
                self._blank.append(block)

    def name(self, block: int, name: bytes) -> None:
        """Does nothing if another block has the name already."""
        if self.named.setdefault(name, block) == block:
            self._names[block] = name
