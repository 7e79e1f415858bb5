"""Builds layers from a checkpoint. Under tensor parallelism, each rank reads only its shard."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from octavo_common.integers import cdiv
from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.layers import (
    Activation,
    Expert,
    Linear,
    Norm,
    Projection,
    Routing,
    Table,
    Weight,
)
from octavo_kernels.lora import Target
from octavo_worker.device.shard import Shard
from octavo_worker.loading.checkpoint import Checkpoint
from octavo_worker.loading.formats.stored_weight import StoredWeight
from octavo_worker.loading.formats.tensor_files import ALL
from octavo_worker.loading.quantize import quantize


class LayerLoader:
    """Reads this rank's shard of each weight, and builds the back end's layers from it.

    `quantization` is what to make of plain weights, if anything. `transposed` means that the
    checkpoint stores a plain weight as [inputs, outputs], as GPT-2 does. If the model
    `takes_adapters`, they may change its column-parallel and row-parallel layers.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        shard: Shard,
        quantization: str = "",
        *,
        takes_adapters: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        self.backend = backend
        self.shard = shard
        self._quantization = quantization
        self._takes_adapters = takes_adapters

    def column_parallel(
        self, name: str, outputs: int, inputs: int, *, bias: bool, transposed: bool = False
    ) -> Projection:
        """Reads this rank's weights of a linear layer that is split by output features."""
        (projection,) = self.fused_column_parallel(
            name, [outputs], inputs, bias=bias, transposed=transposed
        )
        return projection

    def fused_column_parallel(
        self, name: str, sizes: list[int], inputs: int, *, bias: bool, transposed: bool = False
    ) -> list[Projection]:
        """The same for each section of a tensor that holds several, such as Q, K and V."""
        outputs = sum(sizes)
        projections = []
        for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False):
            own = self.shard.part(size)
            rows = slice(start + own.start, start + own.stop)
            weight = self._weight(name, (outputs, inputs), (rows, ALL), transposed)
            vector = self.checkpoint.tensor(f"{name}.bias", outputs, part=(rows,)) if bias else None
            projections.append(
                Projection(weight, vector, self._targets(name, (outputs, inputs), (rows, ALL)))
            )
        return projections

    def row_parallel(
        self, name: str, outputs: int, inputs: int, *, bias: bool, transposed: bool = False
    ) -> Linear:
        """Builds a linear layer that is split by input features, and all-reduces its output.

        Only rank 0 adds the bias, so that the sum includes it once.
        """
        part = ALL, self.shard.part(inputs)
        weight = self._weight(name, (outputs, inputs), part, transposed)
        targets = self._targets(name, (outputs, inputs), part)
        vector = self.checkpoint.tensor(f"{name}.bias", outputs) if bias else None
        projection = Projection(weight, vector if self.shard.rank == 0 else None, targets)
        return self._summed_over_ranks(self.backend.linear(projection))

    def experts(
        self,
        name: str,
        count: int,
        width: int,
        inner: int,
        activation: Activation,
        *,
        top_k: int,
        normalize: bool,
    ) -> Linear:
        """Builds a mixture of experts. Each is split across the ranks, as an MLP is.

        `--quantization` leaves the router alone: it is small, and its errors change the experts.
        """
        own = self.shard.part(inner)

        def read(expert: str) -> Expert:
            return Expert(
                gate=self._weight(f"{expert}.gate_proj", (inner, width), (own, ALL), False),
                up=self._weight(f"{expert}.up_proj", (inner, width), (own, ALL), False),
                down=self._weight(f"{expert}.down_proj", (width, inner), (ALL, own), False),
            )

        if stored := self.checkpoint.quantized(f"{name}.gate", count, width):
            router = stored.part(range(count), range(width)).dequantize()
        else:
            router = self.checkpoint.tensor(f"{name}.gate.weight", count, width)
        experts = (read(f"{name}.experts.{index}") for index in range(count))
        layer = self.backend.experts(Routing(router, top_k, normalize), experts, activation)
        return self._summed_over_ranks(layer)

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
        """Builds the token embedding and the LM head, which are one object if they are tied.

        As in transformers, a stored head that differs from the embedding is not tied to it.
        """
        head = "lm_head"
        if tied and self.checkpoint.has_weight(head):
            if self.checkpoint.has_weight(name):
                tied = self.checkpoint.is_copy(head, name, rows, width)
            else:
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

    def _targets(
        self, name: str, shape: tuple[int, int], part: tuple[slice, slice]
    ) -> tuple[Target, ...]:
        target = Target(name, range(shape[0])[part[0]], range(shape[1])[part[1]])
        return (target,) if self._takes_adapters else ()

    def _summed_over_ranks(self, layer: Linear) -> Linear:
        return layer if self.shard.size == 1 else lambda x: self.all_reduce(layer(x))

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
        """On the back end's device, so that a GPU does any quantising and joining itself."""
        stored = (shape[::-1], part[::-1]) if transposed else (shape, part)
        weight = self.checkpoint.tensor(f"{name}.weight", *stored[0], part=stored[1])
        return (weight.T if transposed else weight).to(self.backend.device)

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
        self._rows_per_rank = cdiv(rows, loader.shard.size)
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
