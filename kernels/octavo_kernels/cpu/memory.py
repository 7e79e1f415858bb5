"""Memory on huge pages, which spare a stream of weights most of its TLB misses."""

import contextlib
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_CHUNK = 256 << 20


def allocate(size: int) -> Tensor:
    """`size` zeroed bytes. The system backs each page only when it is first touched."""
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        region.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE
    return memory[start : start + size]


class Arena:
    """Lays small allocations end to end, so that they share huge pages."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if len(self._rest) < size:
            self._rest = allocate(max(size, _CHUNK))
        taken, self._rest = self._rest[:size], self._rest[size + -size % 64 :]
        return taken
