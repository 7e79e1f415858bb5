"""Tensor parallelism: a rank's share of the model, and its collective operations."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from octavo_common.errors import FatalError


@dataclass(frozen=True)
class Shard:
    """One rank's position among a worker's `size` tensor-parallel ranks."""

    rank: int = 0
    size: int = 1
    deterministic: bool = False

    def part(self, total: int, unit: int = 1) -> slice:
        """Returns this rank's slice of a dimension, in whole units. Ranks may share a unit."""
        start, stop = (total // unit * rank // self.size for rank in (self.rank, self.rank + 1))
        return slice(start * unit, max(stop, start + 1) * unit)

    def kv_heads(self, total: int) -> int:
        """As `heads`. With more ranks than KV heads, each rank has a copy of one."""
        return 1 if self.size % total == 0 else self.heads(total, "KV heads")

    def heads(self, total: int, kind: str) -> int:
        """Returns this rank's number of heads. `kind` names them in the error message."""
        if total % self.size:
            raise FatalError(
                f"--tensor-parallel-size {self.size} does not divide the model's {total} {kind}"
            )
        return total // self.size

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Returns every rank's `x`, in rank order."""
        if self.size == 1:
            return [x]
        gathered = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for _ in range(self.size)]
        distributed.all_gather(gathered, x.contiguous())
        return gathered

    def all_reduce(self, x: Tensor) -> Tensor:
        """Replaces `x` with its sum over the ranks, and returns it."""
        if x.is_cuda and not self.deterministic:
            distributed.all_reduce(x)
            return x
        # Add in rank order. torch's own sum takes its order from an element's position in
        # the tensor, which breaks batch invariance.
        first, *others = self.all_gather(x)
        return x.copy_(sum(others, first))

    def all_reduce_min(self, value: int, device: torch.device) -> int:
        """Returns the minimum of `value` over the ranks."""
        return min(self._of_every_rank(value, device))

    def all_equal(self, value: int, device: torch.device) -> bool:
        """Whether every rank has the same `value`."""
        return len(set(self._of_every_rank(value, device))) == 1

    def _of_every_rank(self, value: int, device: torch.device) -> list[int]:
        if self.size == 1:
            return [value]
        return [int(each) for each in self.all_gather(torch.tensor([value], device=device))]
