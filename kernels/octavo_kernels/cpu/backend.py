"""Builds layers on the C++ kernels."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from octavo_kernels.cpu import _native, memory
from octavo_kernels.cpu.adapters import CpuAdapters
from octavo_kernels.cpu.cache import PagedCache
from octavo_kernels.cpu.numerics import Numerics
from octavo_kernels.cpu.packing import Packed, Packer
from octavo_kernels.cpu.tape import Replayer, Tape
from octavo_kernels.host_arrays import array_of, tensor_of
from octavo_kernels.interface.backend import Backend, BackendUnavailableError, build_id
from octavo_kernels.interface.cache import Batch, CacheShape, Heads, KVCache
from octavo_kernels.interface.graphs import Forward
from octavo_kernels.interface.layers import (
    Activation,
    Expert,
    Linear,
    Mixture,
    Norm,
    Op,
    Pointwise,
    Projection,
    Routing,
    Table,
    Weight,
)
from octavo_kernels.interface.sampling import LogitEdits, TokenMasks
from octavo_kernels.lora import Target


class CpuBackend(Backend):
    """Runs the C++ kernels on a thread pool. Its results are batch-invariant."""

    name = "cpu"
    is_batch_invariant = True
    adapters: CpuAdapters

    def __init__(self, threads: int, numerics: Numerics) -> None:
        self.device = torch.device("cpu")
        self.instruction_set = numerics.instruction_set
        self.dtype = numerics.dtype
        self.compute_dtype = numerics.compute_dtype
        self.kv_dtype = numerics.kv_dtype
        self.numerics = f"{numerics}, build {build_id(Path(_native.__file__))}"
        is_fast = _native.has_fast_bfloat16(self.instruction_set)
        if self.compute_dtype == torch.bfloat16 and not is_fast:
            self.warning = "--compute-dtype bfloat16 is slower than float32 with these instructions"
        try:
            self.runtime = _native.Runtime(numerics.instruction_set, threads)
        except (RuntimeError, MemoryError) as error:
            raise BackendUnavailableError(
                f"it could not start {threads} threads ({error}): lower --threads, "
                "or raise the system's limits on processes and memory"
            ) from error
        self._arena = memory.Arena()
        self._packer = Packer(self.runtime, self._arena, numerics)
        self._tape = Tape()
        self.adapters = CpuAdapters(self.runtime, numerics.dtype)

    def linear(
        self,
        projection: Projection,
        activation: Activation = "none",
        gate: Projection | None = None,
    ) -> Linear:
        if gate is not None and gate.layout() != projection.layout():
            return self._gated_apart(projection, activation, gate)
        packed = self._pack([projection] if gate is None else [gate, projection], activation)
        feeds_linear = activation != "none" or gate is not None
        dtype = self._input_dtype(packed.outputs) if feeds_linear else torch.float32
        return _PackedLinear(self._tape, [packed], dtype)

    def _side_by_side(self, sections: Sequence[Projection]) -> "_PackedLinear":
        packed = [self._pack([section], "none") for section in sections]
        return _PackedLinear(self._tape, packed, torch.float32)

    def _pack(self, parts: Sequence[Projection], activation: Activation) -> Packed:
        adapters = self.adapters.of([target for part in parts for target in part.targets])
        packed = self._packer.pack(parts, activation)
        return packed._replace(adapters=adapters.native) if adapters else packed

    def experts(
        self, routing: Routing, experts: Iterable[Expert], activation: Activation
    ) -> Mixture:
        def pack(parts: list[Projection], kind: Activation = "none") -> _native.MatrixSlicer:
            return self._packer.pack(parts, kind).matrix.slicer()

        scales = None if routing.scales is None else routing.scales.numpy()
        kind = _native.Activation[activation]
        native = _native.Experts(self.runtime, kind, routing.top_k, routing.normalize, scales)
        for gate, up, down in experts:
            if gate.layout() == up.layout():
                native.add(None, pack([gate, up], activation), pack([down]))
            else:
                native.add(pack([gate]), pack([up]), pack([down]))

        def mix(x: Tensor, logits: Tensor) -> Tensor:
            y = self._tape.output(x.shape[0], x.shape[1])
            self._tape.call(native.multiply(array_of(x), array_of(logits), array_of(y)))
            return y

        return mix

    def table(self, weight: Weight, targets: tuple[Target, ...] = ()) -> Table:
        return self._side_by_side([Projection(weight, targets=targets)])

    def _input_dtype(self, width: int) -> torch.dtype:
        """The type of a tensor that only feeds linear layers: bfloat16, if they would round it."""
        return torch.float32 if width % _native.BFLOAT16_DEPTH else self.compute_dtype

    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, *, feeds_linear: bool = False
    ) -> Norm:
        dtype = self._input_dtype(len(weight)) if feeds_linear else torch.float32
        scale = self._arena.copy(weight.float()).numpy()
        shift = None if bias is None else self._arena.copy(bias.float()).numpy()

        def normalise(residual: Tensor, update: Tensor | None) -> Tensor:
            y = self._tape.output(len(residual), len(scale), dtype)
            added = None if update is None else update.numpy()
            arrays = residual.numpy(), added, array_of(y)
            self._tape.call(self.runtime.norm(scale, shift, epsilon, *arrays))
            return y

        return normalise

    def section_norm(self, weights: Sequence[Tensor], epsilon: float) -> Linear:
        scales = self._arena.copy(torch.cat(list(weights)).float()).numpy()
        sizes = list(map(len, weights))

        def normalise(x: Tensor) -> Tensor:
            self._tape.call(self.runtime.section_norm(scales, sizes, epsilon, x.numpy()))
            return x

        return normalise

    def pointwise(
        self, activation: Activation = "none", scale: float = 1, first_factor: int = 0
    ) -> Pointwise:
        bind = partial(self.runtime.pointwise, _native.Activation[activation], scale, first_factor)

        def run(x: Tensor, factors: Tensor | None = None, addend: Tensor | None = None) -> Tensor:
            like = factors if factors is not None and x.shape[1] == 1 else x
            y = self._tape.output(len(x), like.shape[1]) if addend is None else addend
            others = None if factors is None else factors.numpy()
            self._tape.call(bind(x.numpy(), others, addend is not None, y.numpy()))
            return y

        return run

    def kv_cache(self, shape: CacheShape, num_blocks: int, block_size: int) -> KVCache:
        layout = self.block_layout(shape, block_size)
        sizes = shape, layout, num_blocks, block_size
        return PagedCache(self.runtime, self._tape, self.kv_dtype, self._input_dtype, *sizes)

    def layer_parts(self, heads: Heads, block_size: int) -> tuple[int, int]:
        """A part is one KV head's keys and values."""
        return heads.num_kv_heads, 2 * block_size * self._head_bytes(heads)

    def compile(self, forward: Forward, cache: KVCache) -> Callable[[Tensor, Batch], Tensor]:
        return Replayer(self._tape, forward, cache, self.adapters)

    def op(self, function: Op) -> Op:
        return partial(self._tape.op, function)

    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> None:
        self.runtime.edit_logits(
            array_of(logits),
            array_of(edits.rows),
            array_of(edits.count_rows),
            array_of(edits.bias_rows),
            array_of(edits.repetition_penalty),
            array_of(edits.presence_penalty),
            array_of(edits.frequency_penalty),
            array_of(edits.drafted_tokens),
            array_of(edits.token_counts),
            array_of(edits.biases),
        )

    def mask_logits(self, logits: Tensor, masks: TokenMasks) -> None:
        self.runtime.mask_logits(
            array_of(logits), array_of(masks.rows), array_of(masks.mask_rows), array_of(masks.bits)
        )

    def sample(self, logits: Tensor, vocab_size: int, samples: Tensor) -> Tensor:
        tokens = np.empty(len(array_of(logits)), np.int32)
        self.runtime.sample(array_of(logits), vocab_size, array_of(samples), tokens)
        return tensor_of(tokens)

    def logprobs(
        self,
        logits: Tensor,
        vocab_size: int,
        tokens: Tensor,
        top: int,
        own_tops: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        ids = torch.empty((len(logits), 1 + top), dtype=torch.int32)
        values = torch.empty(ids.shape)
        self.runtime.logprobs(
            array_of(logits), vocab_size, tokens.numpy(), ids.numpy(), values.numpy()
        )
        return ids, values


class _PackedLinear:
    """Packed matrices whose outputs lie side by side, or a single matrix as an embedding table."""

    def __init__(self, tape: Tape, sections: list[Packed], output_dtype: torch.dtype) -> None:
        self._tape = tape
        self._sections = sections
        self._outputs = sum(section.outputs for section in sections)
        self._output_dtype = output_dtype

    def __call__(self, x: Tensor) -> Tensor:
        y = self._tape.output(x.shape[0], self._outputs, self._output_dtype)
        column = 0
        for section in self._sections:
            arrays = array_of(x), array_of(y)
            self._tape.call(section.matrix.multiply(*arrays, column, section.adapters))
            column += section.outputs
        return y

    def lookup(self, ids: Tensor) -> Tensor:
        (table,) = self._sections
        y = self._tape.output(len(ids), table.inputs)
        self._tape.call(table.matrix.gather(ids.numpy(), y.numpy()))
        return y
