"""One rank's place in a tensor-parallel group, and its exchanges with the other ranks."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from octavo_common.errors import FatalError


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1
    deterministic: bool = False

    def part(self, total: int) -> slice:
        return slice(total * self.rank // self.size, total * (self.rank + 1) // self.size)

    def heads(self, total: int, kind: str) -> int:
        if total % self.size:
            raise FatalError(
                f"--tensor-parallel-size {self.size} does not divide the model's {total} {kind}"
            )
        return total // self.size

    def gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's `x`."""
        if self.size == 1:
            return [x]
        everyone = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for _ in range(self.size)]
        distributed.all_gather(everyone, x.contiguous())
        return everyone

    def sum_in_place(self, x: Tensor) -> None:
        if x.is_cuda and not self.deterministic:
            distributed.all_reduce(x)
            return
        # A library's sum takes its order from an element's place, which breaks batch invariance.
        first, *others = self.gather(x)
        x.copy_(sum(others, first))

    def least(self, value: int, device: torch.device) -> int:
        return min(int(each) for each in self.gather(torch.tensor([value], device=device)))
