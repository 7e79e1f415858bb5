"""Builds layers from a checkpoint. Under tensor parallelism, each rank reads only its shard."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from octavo_common import families
from octavo_common.families.family import ExpertsShape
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

    `quantization` is what to make of unquantised weights, if anything. If the model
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
        self.family = families.of(checkpoint.config)
        self._linears = self.family.linears()
        self.all_reduce = (lambda x: x) if shard.size == 1 else backend.op(shard.all_reduce)

    def column_parallel(self, names: Iterable[str]) -> list[Projection]:
        """Reads this rank's output features of the modules. Each section is one projection."""
        projections = []
        for name in names:
            shape = self._linears[name]
            starts = accumulate(shape.sections, initial=0)
            for start, size in zip(starts, shape.sections, strict=False):
                own = self.shard.part(size)
                rows = slice(start + own.start, start + own.stop)
                projections.append(self._projection(name, (rows, ALL)))
        return projections

    def fused_linear(self, names: Iterable[str]) -> Linear:
        """Builds one column-parallel layer from modules that share an input, such as Q, K and V."""
        return self.backend.fused_linear(self.column_parallel(names))

    def row_parallel(self, name: str) -> Linear:
        """Builds a linear layer that is split by input features, and all-reduces its output."""
        projection = self._projection(name, (ALL, self.shard.part(self._linears[name].inputs)))
        if self.shard.rank:  # only rank 0 adds the bias, so that the sum includes it once
            projection = replace(projection, bias=None)
        return self._summed_over_ranks(self.backend.linear(projection))

    def experts(self, name: str, width: int, shape: ExpertsShape, activation: Activation) -> Linear:
        """Builds a mixture of experts. Each expert is split across the ranks, as an MLP is.

        `--quantization` leaves the router alone: it is small, and its errors change the routing.
        """
        count, inner, top_k, normalize = shape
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

    def layer_norm(
        self, name: str, width: int, epsilon: float, *, feeds_linear: bool = False
    ) -> Norm:
        weight, bias = (self.checkpoint.tensor(f"{name}.{k}", width) for k in ("weight", "bias"))
        return self.backend.norm(weight, bias, epsilon, feeds_linear=feeds_linear)

    def embedding_and_head(self, name: str, width: int) -> tuple[Table, Linear]:
        """Builds the token embedding and the LM head, which are one object if they are tied.

        As in transformers, a stored head that differs from the embedding is not tied to it.
        """
        rows, tied = self.family.config["vocab_size"], self.family.config["tie_word_embeddings"]
        head = "lm_head"
        if tied and self.checkpoint.has_weight(head):
            if self.checkpoint.has_weight(name):
                tied = self.checkpoint.is_copy(head, name, rows, width)
            else:
                name = head  # a tied weight may be saved under either name
        embedding = self._embedding(name, rows, width)
        return embedding, embedding if tied else self._embedding(head, rows, width)

    def table_rows(self, name: str, shape: tuple[int, int], rows: range) -> Weight:
        """Reads rows of an embedding table or an LM head. Rows past its end are zeros.

        Any `--quantization` makes the table int8, since fewer bits cost much of a model's quality.
        """
        if stored := self._quantized(name, shape, self._quantization and "int8", False):
            return stored.part(rows, range(shape[1]))
        weight = self.checkpoint.tensor(
            f"{name}.weight", *shape, part=(slice(rows.start, rows.stop),)
        )
        padding = len(rows) - len(weight)
        return functional.pad(weight, (0, 0, 0, padding)) if padding else weight

    def _projection(self, name: str, part: tuple[slice, slice]) -> Projection:
        """Reads some outputs and inputs of one of the family's linear modules."""
        module = self._linears[name]
        outputs, inputs = shape = module.outputs, module.inputs
        weight = self._weight(name, shape, part, module.transposed)
        bias = (
            self.checkpoint.tensor(f"{name}.bias", outputs, part=part[:1]) if module.bias else None
        )
        target = Target(name, range(outputs)[part[0]], range(inputs)[part[1]])
        return Projection(weight, bias, (target,) if self._takes_adapters else ())

    def _summed_over_ranks(self, layer: Linear) -> Linear:
        return layer if self.shard.size == 1 else lambda x: self.all_reduce(layer(x))

    def _weight(
        self, name: str, shape: tuple[int, int], part: tuple[slice, slice], transposed: bool
    ) -> Weight:
        if stored := self._quantized(name, shape, self._quantization, transposed):
            return stored.part(range(shape[0])[part[0]], range(shape[1])[part[1]])
        return self._unquantized(name, shape, part, transposed)

    def _quantized(
        self, name: str, shape: tuple[int, int], quantization: str, transposed: bool
    ) -> StoredWeight | None:
        if not quantization:
            return self.checkpoint.quantized(name, *shape)
        if transposed:  # reading any row takes reading the whole matrix, so do that only once
            whole = self._unquantized(name, shape, (ALL, ALL), True)
            return quantize(quantization, lambda rows: whole[rows], *shape)
        return quantize(
            quantization, lambda rows: self._unquantized(name, shape, (rows, ALL), False), *shape
        )

    def _unquantized(
        self, name: str, shape: tuple[int, int], part: tuple[slice, slice], transposed: bool
    ) -> Tensor:
        """The result is on the device, so that a GPU does any quantising and joining itself."""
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
        count = cdiv(rows, loader.shard.size)
        first = count * loader.shard.rank
        own = loader.table_rows(name, (rows, width), range(first, first + count))
        self._table = loader.backend.table(own)
        self._to_local = loader.backend.op(lambda ids: (ids - first).clamp(0, count - 1))
        self._zero_foreign = loader.backend.op(
            lambda found, ids, local: found.masked_fill_((local != ids - first)[:, None], 0)
        )

    def __call__(self, x: Tensor) -> Tensor:
        """Returns the logits of the whole vocabulary, gathered from all ranks."""
        logits = self._loader.shard.all_gather(self._table(x))
        return torch.cat(logits, dim=1)[:, : self._vocab_size].contiguous()

    def lookup(self, ids: Tensor) -> Tensor:
        local = self._to_local(ids)
        return self._loader.all_reduce(self._zero_foreign(self._table.lookup(local), ids, local))
