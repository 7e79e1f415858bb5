"""Makes layers from a checkpoint. Under tensor parallelism, each rank reads only its share."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from octavo_kernels.interface import Backend, Linear, Norm, Projection, Table
from octavo_worker.execution.shard import Shard
from octavo_worker.loading.checkpoint import Checkpoint

_ALL = slice(None)


class LayerLoader:
    def __init__(self, checkpoint: Checkpoint, backend: Backend, shard: Shard) -> None:
        self.checkpoint, self.backend, self.shard = checkpoint, backend, shard

    def column_parallel(
        self,
        name: str,
        outputs: int,
        inputs: int,
        *,
        bias: bool,
        transposed: bool = False,
        sections: int = 1,
    ) -> Projection:
        """Into heads or the MLP: this rank's outputs, from each of `sections` side by side."""
        size = outputs // sections
        own, pieces = self.shard.part(size), []
        for start in range(0, outputs, size):
            rows = slice(start + own.start, start + own.stop)
            weight = self._weight(name, (outputs, inputs), (rows, _ALL), transposed)
            shift = self.checkpoint.tensor(f"{name}.bias", outputs, part=(rows,)) if bias else None
            pieces.append(Projection(weight, shift))
        return pieces[0] if sections == 1 else fused(*pieces)

    def row_parallel(
        self, name: str, outputs: int, inputs: int, *, bias: bool, transposed: bool = False
    ) -> Linear:
        """Back to the residual stream: each rank takes its inputs, and the results are summed."""
        weight = self._weight(name, (outputs, inputs), (_ALL, self.shard.part(inputs)), transposed)
        adds_bias = bias and self.shard.rank == 0
        shift = self.checkpoint.tensor(f"{name}.bias", outputs) if adds_bias else None
        layer = self.backend.linear(Projection(weight, shift))
        return layer if self.shard.size == 1 else lambda x: self.summed(layer(x))

    def norm(self, name: str, width: int, epsilon: float, *, bias: bool) -> Norm:
        shift = self.checkpoint.tensor(f"{name}.bias", width) if bias else None
        return self.backend.norm(self.checkpoint.tensor(f"{name}.weight", width), shift, epsilon)

    def embedding_and_head(
        self, name: str, rows: int, width: int, *, tied: bool
    ) -> tuple[Table, Linear]:
        head = "lm_head.weight"
        if tied and name not in self.checkpoint and head in self.checkpoint:
            name = head  # the one tensor may have been saved under either name
        embedding = self._vocabulary(name, rows, width)
        return embedding, embedding if tied else self._vocabulary(head, rows, width)

    def summed(self, x: Tensor) -> Tensor:
        self.backend.call(partial(self.shard.sum_in_place, x.detach()))
        return x

    def _weight(
        self, name: str, shape: tuple[int, int], part: tuple[slice, slice], transposed: bool
    ) -> Tensor:
        if transposed:
            return self.checkpoint.tensor(f"{name}.weight", *shape[::-1], part=part[::-1]).T
        return self.checkpoint.tensor(f"{name}.weight", *shape, part=part)

    def _vocabulary(self, name: str, rows: int, width: int) -> Table:
        if self.shard.size == 1:
            return self.backend.table(self.checkpoint.tensor(name, rows, width))
        return _SplitTable(self, name, rows, width)


class _SplitTable:
    """Each rank has an equal run of rows, padded with zeros, and one zero row for foreign ids."""

    def __init__(self, loader: LayerLoader, name: str, rows: int, width: int) -> None:
        self._loader, self._rows = loader, rows
        self._count = -(-rows // loader.shard.size)
        self._first = self._count * loader.shard.rank
        own = slice(self._first, min(rows, self._first + self._count))
        weight = loader.checkpoint.tensor(name, rows, width, part=(own,))
        padding = self._count + 1 - len(weight)
        self._table = loader.backend.table(functional.pad(weight, (0, 0, 0, padding)))

    def __call__(self, x: Tensor) -> Tensor:
        logits = self._loader.shard.gather(self._table(x)[:, : self._count])
        return torch.cat(logits, dim=1)[:, : self._rows].contiguous()

    def lookup(self, ids: Tensor) -> Tensor:
        local = torch.empty_like(ids)

        def localise() -> None:
            own = (ids >= self._first) & (ids < self._first + self._count)
            local.copy_(torch.where(own, ids - self._first, self._count))

        self._loader.backend.call(localise)
        return self._loader.summed(self._table.lookup(local))


def fused(*parts: Projection) -> Projection:
    """One projection whose outputs are those of `parts`, side by side."""
    biases = [part.bias for part in parts if part.bias is not None]
    return Projection(torch.cat([p.weight for p in parts]), torch.cat(biases) if biases else None)
