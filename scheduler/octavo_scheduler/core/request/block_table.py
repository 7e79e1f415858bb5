"""The blocks that one sequence holds."""

from collections.abc import Iterable
from itertools import chain

NO_BLOCK = -1  # stands for a block that a group does not hold, such as one behind its window


class BlockTable:
    """One list of block ids for each KV group. Index `i` of each list covers the same positions."""

    __slots__ = ("groups",)

    def __init__(self, groups: Iterable[list[int]] = ()) -> None:
        self.groups = list(groups)

    def __len__(self) -> int:
        """The number of indexes, which is the same in every group."""
        return len(self.groups[0]) if self.groups else 0

    def entries(self, start: int = 0, end: int | None = None) -> list[int]:
        """The blocks at a range of indexes, in worker.proto's order: each group's in turn."""
        if len(self.groups) == 1:
            return self.groups[0][start:end]
        return list(chain(*zip(*(blocks[start:end] for blocks in self.groups), strict=True)))
