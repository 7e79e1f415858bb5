"""Builds layers from a checkpoint. Under tensor parallelism, each rank reads only its shard."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from octavo_common import families
from octavo_common.families.family import ExpertsShape, LinearShape
from octavo_common.integers import cdiv
from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.layers import (
    Activation,
    Expert,
    Linear,
    Mixture,
    Norm,
    Projection,
    Routing,
    Table,
    Weight,
)
from octavo_kernels.lora import HEAD, Target
from octavo_worker.device.shard import Shard
from octavo_worker.loading.checkpoint import Checkpoint
from octavo_worker.loading.formats.stored_weight import StoredWeight
from octavo_worker.loading.formats.tensor_files import ALL
from octavo_worker.loading.quantize import quantize


class LayerLoader:
    """Reads this rank's shard of each weight, and builds the back end's layers from it.

    `quantization` is what to make of unquantised weights, if anything. If the model
    `takes_adapters`, they may change its linear layers and its head.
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
                own = self.shard.part(size, shape.head_size)
                rows = slice(start + own.start, start + own.stop)
                projections.append(self._projection(name, (rows, ALL)))
        return projections

    def fused_linear(self, names: Iterable[str]) -> Linear:
        """Builds one column-parallel layer from modules that share an input, such as Q, K and V."""
        return self.backend.fused_linear(self.column_parallel(names))

    def row_parallel(self, name: str) -> Linear:
        """Builds a linear layer that is split by input features, and all-reduces its output."""
        return self.summed_over_ranks(self.row_shard(name))

    def row_shard(self, name: str) -> Linear:
        """As `row_parallel`, for a caller that all-reduces several such outputs at once."""
        projection = self._projection(name, (ALL, self.shard.part(self._linears[name].inputs)))
        return self.backend.linear(self._biased_once(projection))

    def summed_over_ranks(self, layer: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return layer if self.shard.size == 1 else lambda *x: self.all_reduce(layer(*x))

    def experts(
        self,
        name: str,
        width: int,
        shape: ExpertsShape,
        activation: Activation,
        scales: Tensor | None = None,
    ) -> Mixture:
        """Builds this rank's share of a mixture of experts. Each expert is split as an MLP is."""
        inner = shape.inner
        own = self.shard.part(inner)
        is_fused = self.checkpoint.has_weight(f"{name}.0.gate_up_proj")
        transposed = is_fused and shape.is_interleaved
        up = LinearShape(width, [inner * (1 + is_fused)], shape.bias, transposed)
        down = LinearShape(inner, [width], shape.bias, transposed)
        rows = [("gate_proj", own), ("up_proj", own)]
        if transposed:
            rows = [("gate_up_proj", slice(2 * own.start + i, 2 * own.stop, 2)) for i in (0, 1)]
        elif is_fused:
            rows = [("gate_up_proj", slice(own.start + i, own.stop + i)) for i in (0, inner)]

        def read(expert: str) -> Expert:
            gate_and_up = [self._read(f"{expert}.{kind}", up, (part, ALL)) for kind, part in rows]
            narrowing = self._read(f"{expert}.down_proj", down, (ALL, own))
            return Expert._make([*gate_and_up, self._biased_once(narrowing)])

        experts = (read(f"{name}.{index}") for index in range(shape.count))
        routing = Routing(shape.top_k, shape.normalize, scales)
        return self.backend.experts(routing, experts, activation)

    def router(self, name: str, width: int, count: int, *, bias: bool = False) -> Linear:
        """Builds a router, which is small, and never quantised: errors would change the routing."""
        if stored := self.checkpoint.quantized(name, count, width):
            weight = stored.part(range(count), range(width)).dequantize()
        else:
            weight = self.checkpoint.tensor(f"{name}.weight", count, width)
        biases = self.checkpoint.tensor(f"{name}.bias", count) if bias else None
        return self.backend.linear(Projection(weight, biases, self._targets(name, (ALL, ALL))))

    def replicated(self, name: str) -> Linear:
        """Builds a linear layer that every rank holds whole."""
        return self.backend.linear(self._projection(name, (ALL, ALL)))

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
        if tied and self.checkpoint.has_weight(HEAD):
            if self.checkpoint.has_weight(name):
                tied = self.checkpoint.is_copy(HEAD, name, rows, width)
            else:
                name = HEAD  # a tied weight may be saved under either name
        embedding = self.embedding(name, rows, width, is_head=tied)
        return embedding, embedding if tied else self.embedding(HEAD, rows, width, is_head=True)

    def embedding(self, name: str, rows: int, width: int, *, is_head: bool = False) -> Table:
        count = cdiv(rows, self.shard.size)
        own = range(count * self.shard.rank, count * (self.shard.rank + 1))
        targets = (Target(HEAD, own, range(width)),) if is_head and self._takes_adapters else ()
        table = self.backend.table(self._table_rows(name, (rows, width), own), targets)
        return table if self.shard.size == 1 else _VocabParallelEmbedding(self, table, own, rows)

    def _table_rows(self, name: str, shape: tuple[int, int], rows: range) -> Weight:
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
        projection = self._read(name, self._linears[name], part)
        return replace(projection, targets=self._targets(name, part))

    def _targets(self, name: str, part: tuple[slice, slice]) -> tuple[Target, ...]:
        if not (self._takes_adapters and (module := self._linears.get(name))):
            return ()
        return (Target(name, range(module.outputs)[part[0]], range(module.inputs)[part[1]]),)

    def _biased_once(self, projection: Projection) -> Projection:
        """Only rank 0 adds a row-parallel bias, so that the sum includes the bias once."""
        return replace(projection, bias=None) if self.shard.rank else projection

    def _read(self, name: str, module: LinearShape, part: tuple[slice, slice]) -> Projection:
        outputs, inputs = shape = module.outputs, module.inputs
        bias = self.checkpoint.tensor(f"{name}.bias", outputs)[part[0]] if module.bias else None
        if stored := self._quantized(name, shape, self._quantization, module.transposed):
            return Projection(stored.part(range(outputs)[part[0]], range(inputs)[part[1]]), bias)
        return Projection(self._unquantized(name, shape, part, module.transposed), bias)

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


class _VocabParallelEmbedding:
    """An embedding table or LM head whose vocabulary is split across the ranks.

    Each rank holds an equal range of rows, padded with zeros. A lookup gives zeros for the ids that
    other ranks hold, so an all-reduce completes it.
    """

    def __init__(self, loader: LayerLoader, table: Table, own: range, vocab_size: int) -> None:
        self._loader = loader
        self._table = table
        self._vocab_size = vocab_size
        first, count = own.start, len(own)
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
