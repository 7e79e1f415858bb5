"""Builds layers from a checkpoint. Under tensor parallelism, each rank reads only its shard."""

import torch
from torch import Tensor
from torch.nn import functional

from octavo_kernels.interface import Backend, Linear, Norm, Projection, Table, Weight
from octavo_worker.execution.shard import Shard
from octavo_worker.loading.checkpoint import Checkpoint
from octavo_worker.loading.formats.stored_weight import StoredWeight
from octavo_worker.loading.formats.tensor_files import ALL
from octavo_worker.loading.quantize import quantize


class LayerLoader:
    """Reads this rank's shard of each weight, and builds the back end's layers from it.

    `quantization` is what to make of plain weights, if anything. `transposed` means that the
    checkpoint stores a plain weight as [inputs, outputs], as GPT-2 does.
    """

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, shard: Shard, quantization: str = ""
    ) -> None:
        self.checkpoint = checkpoint
        self.backend = backend
        self.shard = shard
        self._quantization = quantization

    def column_parallel(
        self,
        name: str,
        outputs: int,
        inputs: int,
        *,
        bias: bool,
        transposed: bool = False,
        section: tuple[int, int] = (0, 1),
    ) -> Projection:
        """Reads this rank's weights of a linear layer that is split by output features.

        If the tensor holds several fused sections, such as Q, K and V, `section` is the index of
        the one to read, and their number.
        """
        size = outputs // section[1]
        own = self.shard.part(size)
        rows = slice(section[0] * size + own.start, section[0] * size + own.stop)
        weight = self._weight(name, (outputs, inputs), (rows, ALL), transposed)
        bias_vector = (
            self.checkpoint.tensor(f"{name}.bias", outputs, part=(rows,)) if bias else None
        )
        return Projection(weight, bias_vector)

    def row_parallel(
        self, name: str, outputs: int, inputs: int, *, bias: bool, transposed: bool = False
    ) -> Linear:
        """Builds a linear layer that is split by input features, and all-reduces its output.

        Only rank 0 adds the bias, so that the sum includes it once.
        """
        weight = self._weight(name, (outputs, inputs), (ALL, self.shard.part(inputs)), transposed)
        adds_bias = bias and self.shard.rank == 0
        bias_vector = self.checkpoint.tensor(f"{name}.bias", outputs) if adds_bias else None
        layer = self.backend.linear(Projection(weight, bias_vector))
        return layer if self.shard.size == 1 else lambda x: self.all_reduce(layer(x))

    def replicated(self, name: str, outputs: int, inputs: int) -> Linear:
        """Builds a linear layer without a bias, which every rank holds whole."""
        return self.backend.linear(
            Projection(self._weight(name, (outputs, inputs), (ALL, ALL), False))
        )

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
        head = "lm_head"
        if tied and f"{name}.weight" not in self.checkpoint and f"{head}.weight" in self.checkpoint:
            name = head  # a tied weight may be saved under either name
        embedding = self._embedding(name, rows, width)
        return embedding, embedding if tied else self._embedding(head, rows, width)

    def table_rows(self, name: str, shape: tuple[int, int], rows: range) -> Weight:
        """Reads rows of an embedding table or an LM head. Those past the last are zeros.

        `--quantization` makes it int8, since fewer bits there cost much of a model's quality.
        """
        if stored := self._quantized(name, shape, self._quantization and "int8", False):
            return stored.part(rows, range(shape[1]))
        weight = self.checkpoint.tensor(
            f"{name}.weight", *shape, part=(slice(rows.start, rows.stop),)
        )
        padding = len(rows) - len(weight)
        return functional.pad(weight, (0, 0, 0, padding)) if padding else weight

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums `x` across the ranks, in place, and returns it."""
        alias = x.detach()  # so that a recording does not keep `x`, and its buffer can be reused
        self.backend.call(lambda rows: self.shard.all_reduce(alias[rows]))
        return x

    def _weight(
        self, name: str, shape: tuple[int, int], part: tuple[slice, slice], transposed: bool
    ) -> Weight:
        if stored := self._quantized(name, shape, self._quantization, transposed):
            return stored.part(range(shape[0])[part[0]], range(shape[1])[part[1]])
        return self._plain(name, shape, part, transposed)

    def _quantized(
        self, name: str, shape: tuple[int, int], quantization: str, transposed: bool
    ) -> StoredWeight | None:
        if not quantization:
            return self.checkpoint.quantized(name, *shape)
        if transposed:  # even a few of its rows take reading it whole, so that is done once
            whole = self._plain(name, shape, (ALL, ALL), True)
            return quantize(quantization, lambda rows: whole[rows], *shape)
        return quantize(
            quantization, lambda rows: self._plain(name, shape, (rows, ALL), False), *shape
        )

    def _plain(
        self, name: str, shape: tuple[int, int], part: tuple[slice, slice], transposed: bool
    ) -> Tensor:
        if transposed:
            return self.checkpoint.tensor(f"{name}.weight", *shape[::-1], part=part[::-1]).T
        return self.checkpoint.tensor(f"{name}.weight", *shape, part=part)

    def _embedding(self, name: str, rows: int, width: int) -> Table:
        if self.shard.size == 1:
            return self.backend.table(self.table_rows(name, (rows, width), range(rows)))
        return _VocabParallelEmbedding(self, name, rows, width)


class _VocabParallelEmbedding:
    """An embedding table or LM head whose vocabulary is split across the ranks.

    Each rank holds an equal range of rows, padded with zeros. A lookup gives zeros for the ids that
    other ranks hold, so an all-reduce completes it.
    """

    def __init__(self, loader: LayerLoader, name: str, rows: int, width: int) -> None:
        self._loader = loader
        self._vocab_size = rows
        self._rows_per_rank = -(-rows // loader.shard.size)
        self._first_id = self._rows_per_rank * loader.shard.rank
        own = range(self._first_id, self._first_id + self._rows_per_rank)
        self._table = loader.backend.table(loader.table_rows(name, (rows, width), own))

    def __call__(self, x: Tensor) -> Tensor:
        """Returns the logits of the whole vocabulary, gathered from all ranks."""
        logits = self._loader.shard.all_gather(self._table(x))
        return torch.cat(logits, dim=1)[:, : self._vocab_size].contiguous()

    def lookup(self, ids: Tensor) -> Tensor:
        local = torch.empty_like(ids)
        is_foreign = torch.empty_like(ids, dtype=torch.bool)

        def to_local_ids(_rows: slice) -> None:
            torch.clamp(ids - self._first_id, 0, self._rows_per_rank - 1, out=local)
            torch.ne(local, ids - self._first_id, out=is_foreign)

        self._loader.backend.call(to_local_ids)
        found = self._table.lookup(local)
        alias = found.detach()
        self._loader.backend.call(lambda rows: alias[rows].masked_fill_(is_foreign[rows, None], 0))
        return self._loader.all_reduce(found)
