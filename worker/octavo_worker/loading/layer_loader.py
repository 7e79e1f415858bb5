"""Builds layers from a checkpoint. Under tensor parallelism, each rank reads only its shard."""

import torch
from torch import Tensor
from torch.nn import functional

from octavo_kernels.interface import Backend, Linear, Norm, Projection, Table
from octavo_worker.execution.shard import Shard
from octavo_worker.loading.checkpoint import Checkpoint

_ALL = slice(None)


class LayerLoader:
    """Reads this rank's shard of each weight, and builds the back end's layers from it.

    `transposed` means that the checkpoint stores a weight as [inputs, outputs], as GPT-2 does.
    """

    def __init__(self, checkpoint: Checkpoint, backend: Backend, shard: Shard) -> None:
        self.checkpoint = checkpoint
        self.backend = backend
        self.shard = shard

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
        """Reads this rank's weights of a linear layer that is split by output features.

        If the tensor holds several fused `sections`, such as Q, K and V, each is split separately.
        """
        size = outputs // sections
        own = self.shard.part(size)
        pieces = []
        for start in range(0, outputs, size):
            rows = slice(start + own.start, start + own.stop)
            weight = self._weight(name, (outputs, inputs), (rows, _ALL), transposed)
            bias_vector = (
                self.checkpoint.tensor(f"{name}.bias", outputs, part=(rows,)) if bias else None
            )
            pieces.append(Projection(weight, bias_vector))
        return pieces[0] if sections == 1 else fused(*pieces)

    def row_parallel(
        self, name: str, outputs: int, inputs: int, *, bias: bool, transposed: bool = False
    ) -> Linear:
        """Builds a linear layer that is split by input features, and all-reduces its output.

        Only rank 0 adds the bias, so that the sum includes it once.
        """
        weight = self._weight(name, (outputs, inputs), (_ALL, self.shard.part(inputs)), transposed)
        adds_bias = bias and self.shard.rank == 0
        bias_vector = self.checkpoint.tensor(f"{name}.bias", outputs) if adds_bias else None
        layer = self.backend.linear(Projection(weight, bias_vector))
        return layer if self.shard.size == 1 else lambda x: self.all_reduce(layer(x))

    def norm(
        self, name: str, width: int, epsilon: float, *, bias: bool, feeds_linear: bool = False
    ) -> Norm:
        """Builds a LayerNorm if `bias` is set, and an RMSNorm otherwise."""
        bias_vector = self.checkpoint.tensor(f"{name}.bias", width) if bias else None
        return self.backend.norm(
            self.checkpoint.tensor(f"{name}.weight", width),
            bias_vector,
            epsilon,
            feeds_linear=feeds_linear,
        )

    def embedding_and_head(
        self, name: str, rows: int, width: int, *, tied: bool
    ) -> tuple[Table, Linear]:
        """Builds the token embedding and the LM head. If `tied`, they are the same object."""
        head = "lm_head.weight"
        if tied and name not in self.checkpoint and head in self.checkpoint:
            name = head  # a tied weight may be saved under either name
        embedding = self._embedding(name, rows, width)
        return embedding, embedding if tied else self._embedding(head, rows, width)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums `x` across the ranks, in place, and returns it."""
        alias = x.detach()  # so that a recording does not keep `x`, and its buffer can be reused
        self.backend.call(lambda rows: self.shard.all_reduce(alias[rows]))
        return x

    def _weight(
        self, name: str, shape: tuple[int, int], part: tuple[slice, slice], transposed: bool
    ) -> Tensor:
        if transposed:
            return self.checkpoint.tensor(f"{name}.weight", *shape[::-1], part=part[::-1]).T
        return self.checkpoint.tensor(f"{name}.weight", *shape, part=part)

    def _embedding(self, name: str, rows: int, width: int) -> Table:
        if self.shard.size == 1:
            return self.backend.table(self.checkpoint.tensor(name, rows, width))
        return _VocabParallelEmbedding(self, name, rows, width)


class _VocabParallelEmbedding:
    """An embedding table or LM head whose vocabulary is split across the ranks.

    Each rank holds an equal range of rows, padded with zeros. One extra row of zeros stands for the
    ids that other ranks hold, so an all-reduce completes a lookup.
    """

    def __init__(self, loader: LayerLoader, name: str, rows: int, width: int) -> None:
        self._loader = loader
        self._vocab_size = rows
        self._rows_per_rank = -(-rows // loader.shard.size)
        self._first_id = self._rows_per_rank * loader.shard.rank
        own = slice(self._first_id, min(rows, self._first_id + self._rows_per_rank))
        weight = loader.checkpoint.tensor(name, rows, width, part=(own,))
        padding = self._rows_per_rank + 1 - len(weight)
        self._table = loader.backend.table(functional.pad(weight, (0, 0, 0, padding)))

    def __call__(self, x: Tensor) -> Tensor:
        """Returns the logits of the whole vocabulary, gathered from all ranks."""
        logits = self._loader.shard.all_gather(self._table(x)[:, : self._rows_per_rank])
        return torch.cat(logits, dim=1)[:, : self._vocab_size].contiguous()

    def lookup(self, ids: Tensor) -> Tensor:
        local = torch.empty_like(ids)

        def to_local_ids(_rows: slice) -> None:
            own = (ids >= self._first_id) & (ids < self._first_id + self._rows_per_rank)
            local.copy_(torch.where(own, ids - self._first_id, self._rows_per_rank))

        self._loader.backend.call(to_local_ids)
        return self._loader.all_reduce(self._table.lookup(local))


def fused(*parts: Projection) -> Projection:
    """Concatenates projections along their outputs, so that one matmul computes them all."""
    biases = [part.bias for part in parts if part.bias is not None]
    return Projection(torch.cat([p.weight for p in parts]), torch.cat(biases) if biases else None)
