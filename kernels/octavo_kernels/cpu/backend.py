"""Packs weights for the C++ kernels and calls them. Activations and all sums are float32."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from octavo_kernels.cpu import _native, memory
from octavo_kernels.cpu.numerics import Numerics
from octavo_kernels.cpu.tape import Replayer, Tape
from octavo_kernels.interface import (
    Activation,
    Attention,
    AttentionLayer,
    AttentionShape,
    Backend,
    BackendUnavailableError,
    Batch,
    Forward,
    KVCache,
    Linear,
    LogitEdits,
    Norm,
    Projection,
    Sampling,
    Table,
    build_id,
)

_DTYPES = {
    torch.float32: _native.DType.float32,
    torch.float16: _native.DType.float16,
    torch.bfloat16: _native.DType.bfloat16,
}
_PACK_CHUNK_BYTES = 8 << 20  # packed at a time, so that a matrix is never in memory twice


class CpuBackend(Backend):
    """Runs the C++ kernels on a thread pool. Its results are batch-invariant."""

    name = "cpu"

    def __init__(self, threads: int, numerics: Numerics) -> None:
        self.device = torch.device("cpu")
        self.instruction_set = numerics.instruction_set
        self.dtype = numerics.dtype
        self.compute_dtype = numerics.compute_dtype
        self.kv_dtype = numerics.kv_dtype
        self.numerics = f"{numerics}, build {build_id(_native)}"
        try:
            self.runtime = _native.Runtime(numerics.instruction_set, threads)
        except (RuntimeError, MemoryError) as error:
            raise BackendUnavailableError(
                f"it could not start {threads} threads ({error}): lower --threads, "
                "or raise the system's limits on processes and memory"
            ) from error
        self._arena = memory.Arena()
        self._tape = Tape()

    def linear(
        self,
        projection: Projection,
        activation: Activation = "none",
        gate: Projection | None = None,
    ) -> Linear:
        return self._pack([projection] if gate is None else [gate, projection], activation)

    def table(self, weight: Tensor) -> Table:
        return self._pack([Projection(weight)], "none")

    def _pack(self, parts: list[Projection], activation: Activation) -> "_PackedLinear":
        """Packs one projection, or a gate and its projection, as a `Matrix` of kernels.h."""
        lanes = self.runtime.lanes
        outputs, inputs = parts[0].weight.shape
        stored_dtypes = {part.weight.dtype for part in parts}
        dtype = self.dtype or (stored_dtypes.pop() if len(stored_dtypes) == 1 else torch.float32)
        pair_outputs = 4 * lanes // len(parts)  # outputs in a pair of panels
        pairs_inputs = self.compute_dtype == torch.bfloat16
        extra_inputs = -inputs % _native.BFLOAT16_DEPTH if pairs_inputs else 0

        def to_panels(matrices: list[Tensor], extra: int = 0) -> Tensor:
            """Rearranges [outputs, n] matrices as [panels, n + extra, 2, lanes]."""
            padded = [functional.pad(m, (0, extra, 0, -len(m) % pair_outputs)) for m in matrices]
            vectors = torch.stack([m.reshape(-1, lanes, m.shape[1]) for m in padded], dim=1)
            return vectors.view(-1, 2, lanes, vectors.shape[-1]).permute(0, 3, 1, 2)

        row_bytes = (inputs + extra_inputs) * len(parts) * dtype.itemsize
        panels = self._arena.allocate((outputs + -outputs % pair_outputs) * row_bytes)
        chunk_outputs = max(1, _PACK_CHUNK_BYTES // row_bytes // pair_outputs) * pair_outputs
        for start in range(0, outputs, chunk_outputs):
            weights = [part.weight[start : start + chunk_outputs] for part in parts]
            chunk = to_panels(weights, extra_inputs)
            if pairs_inputs:
                chunk = chunk.unflatten(1, (-1, 2)).movedim(2, -1)
            elif dtype == torch.bfloat16:
                chunk = chunk.transpose(2, 3)
            panels[start * row_bytes :].view(dtype)[: chunk.numel()].view(chunk.shape).copy_(chunk)

        bias = None
        if any(part.bias is not None for part in parts):
            biases = [torch.zeros(outputs) if p.bias is None else p.bias.float() for p in parts]
            bias = to_panels([b[:, None] for b in biases]).flatten().numpy()
        packed = _native.PackedMatrix(
            self.runtime,
            panels.numpy(),
            bias,
            _DTYPES[dtype],
            _DTYPES[self.compute_dtype],
            inputs,
            outputs,
            _native.Activation[activation],
            gated=len(parts) == 2,
        )
        return _PackedLinear(self._tape, packed, inputs, outputs)

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float) -> Norm:
        scale = weight.float().numpy().copy()
        shift = None if bias is None else bias.float().numpy().copy()

        def normalise(residual: Tensor, update: Tensor | None) -> Tensor:
            y, result = self._tape.output(*residual.shape)
            added = None if update is None else update.numpy()
            self._tape.call(self.runtime.norm(scale, shift, epsilon, residual.numpy(), added, y))
            return result

        return normalise

    def kv_cache(self, shape: AttentionShape, num_blocks: int, block_size: int) -> KVCache:
        size = num_blocks * self.block_bytes(shape, block_size)
        return _PagedCache(
            self.runtime, self._tape, size, self.kv_dtype, shape, num_blocks, block_size
        )

    def compile(self, forward: Forward, cache: KVCache) -> Callable[[Tensor, Batch], Tensor]:
        return Replayer(self._tape, forward, cache)

    def call(self, action: Callable[[], None]) -> None:
        self._tape.call(action)

    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> None:
        self.runtime.edit_logits(
            logits.numpy(),
            edits.rows.numpy(),
            edits.count_rows.numpy(),
            edits.bias_rows.numpy(),
            edits.repetition_penalty.numpy(),
            edits.presence_penalty.numpy(),
            edits.frequency_penalty.numpy(),
            edits.token_counts.numpy(),
            edits.biases.numpy(),
        )

    def sample(self, logits: Tensor, vocab_size: int, sampling: Sampling) -> Tensor:
        tokens = np.empty(logits.shape[0], np.int32)
        self.runtime.sample(
            logits.numpy(),
            vocab_size,
            sampling.temperature.numpy(),
            sampling.top_k.numpy(),
            sampling.top_p.numpy(),
            sampling.min_p.numpy(),
            sampling.draw.numpy(),
            tokens,
        )
        return torch.from_numpy(tokens)

    def logprobs(
        self, logits: Tensor, vocab_size: int, tokens: Tensor, top: int
    ) -> tuple[Tensor, Tensor]:
        ids = torch.empty((len(logits), 1 + top), dtype=torch.int32)
        values = torch.empty(ids.shape)
        self.runtime.logprobs(
            logits.numpy(), vocab_size, tokens.numpy(), ids.numpy(), values.numpy()
        )
        return ids, values


class _PackedLinear:
    """A packed weight matrix, as a linear layer or an embedding table."""

    def __init__(self, tape: Tape, packed: _native.PackedMatrix, inputs: int, outputs: int) -> None:
        self._tape = tape
        self._packed = packed
        self._inputs = inputs
        self._outputs = outputs

    def __call__(self, x: Tensor) -> Tensor:
        y, result = self._tape.output(len(x), self._outputs)
        self._tape.call(self._packed.multiply(x.numpy(), y))
        return result

    def lookup(self, ids: Tensor) -> Tensor:
        y, result = self._tape.output(len(ids), self._inputs)
        self._tape.call(self._packed.gather(ids.numpy(), y))
        return result


class _PagedCache:
    """The C++ KV cache: [layers, KV heads, blocks, one head's keys and values for a block]."""

    def __init__(
        self,
        runtime: _native.Runtime,
        tape: Tape,
        size: int,
        dtype: torch.dtype,
        shape: AttentionShape,
        num_blocks: int,
        block_size: int,
    ) -> None:
        self._tape = tape
        self._shape = shape
        data = memory.allocate(size + _native.CACHE_PADDING)
        heads = (shape.num_heads, shape.num_kv_heads, shape.head_size)
        self._paged = _native.PagedCache(
            runtime, data.numpy(), _DTYPES[dtype], num_blocks, block_size, *heads
        )
        self.blocks = (
            data[:size]
            .view(dtype)
            .view(shape.num_layers, shape.num_kv_heads, num_blocks, -1)
            .movedim(2, 0)
        )

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        # numpy copies contiguous spans, where torch goes value by value. It has no bfloat16.
        blocks = self.blocks.view(torch.uint8).numpy()
        blocks[targets.numpy()] = blocks[sources.numpy()]

    def attention(self, batch: Batch) -> Attention:
        self._paged.set_batch(
            batch.positions.numpy(),
            batch.slot_mapping.numpy(),
            batch.query_starts.numpy(),
            batch.table_starts.numpy(),
            batch.block_tables.numpy(),
        )
        return self._attend

    def _attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        y, result = self._tape.output(len(qkv), self._shape.num_heads * self._shape.head_size)
        rotary, norms = (None if t is None else t.numpy() for t in (layer.rotary, layer.head_norms))
        settings = (layer.index, layer.scale, rotary, layer.window, norms, layer.norm_epsilon)
        self._tape.call(self._paged.attend(*settings, qkv.numpy(), y))
        return result
