"""Where a tensor lies in a weight file."""

from pathlib import Path
from typing import NamedTuple


class TensorInfo(NamedTuple):
    """One entry of a weight file's header."""

    name: str  # in the file
    file: Path
    type: str  # as its format names it, such as BF16 or Q4_K
    shape: tuple[int, ...]  # the slowest dimension first, as in torch
    start: int  # a byte offset in the file, or for a pickle, in the tensor's own data
    size: int  # in bytes

    def rows(self, first: int, count: int) -> "TensorInfo":
        """A part of the first dimension."""
        row_bytes = self.size // self.shape[0]
        start, shape = self.start + first * row_bytes, (count, *self.shape[1:])
        return self._replace(shape=shape, start=start, size=count * row_bytes)

    def unstacked(self) -> list["TensorInfo"]:
        """A tensor for each index of the first dimension."""
        return [self.rows(i, 1)._replace(shape=self.shape[1:]) for i in range(self.shape[0])]
