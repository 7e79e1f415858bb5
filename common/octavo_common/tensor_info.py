"""Where a tensor lies in a weight file."""

from pathlib import Path
from typing import NamedTuple


class TensorInfo(NamedTuple):
    """One entry of a safetensors or GGUF header."""

    file: Path
    type: str  # as its format names it, such as BF16 or Q4_K
    shape: tuple[int, ...]  # the slowest dimension first, as in torch
    start: int  # in bytes, from the start of the file
    size: int  # likewise
