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
