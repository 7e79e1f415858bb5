"""Packs weights into the panels that the C++ kernels read. kernels.h describes them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from octavo_common.integers import cdiv
from octavo_kernels.cpu import _native
from octavo_kernels.cpu.memory import Arena
from octavo_kernels.cpu.numerics import Numerics
from octavo_kernels.interface.layers import Activation, Projection
from octavo_kernels.quantized import UNIT, QuantizedRows, QuantizedWeight, WeightType, bit_planes

DTYPES = {
    torch.float32: _native.DType.float32,
    torch.float16: _native.DType.float16,
    torch.bfloat16: _native.DType.bfloat16,
    torch.int8: _native.DType.int8,
}
_CHUNK_BYTES = 8 << 20  # packed at a time, so that a matrix is never in memory twice
_LINE_BYTES = 64
# What both kinds of matrix take: the bias, inputs, outputs, activation, and whether it is gated.
_Common = tuple[NDArray[np.float32] | None, int, int, _native.Activation, bool]


class Packed(NamedTuple):
    """A matrix in the kernels' layout, with its bias and activation."""

    matrix: _native.PackedMatrix | _native.PackedQuantizedMatrix
    outputs: int
    inputs: int
    adapters: _native.MatrixAdapters | None = None


class Packer:
    """Packs matrices for one instruction set and arithmetic."""

    def __init__(self, runtime: _native.Runtime, arena: Arena, numerics: Numerics) -> None:
        self._runtime = runtime
        self._arena = arena
        self._numerics = numerics

    def pack(self, parts: Sequence[Projection], activation: Activation) -> Packed:
        """Packs one projection, or a gate and its projection, which have one layout."""
        outputs, inputs = parts[0].weight.shape
        bias = None
        if any(part.bias is not None for part in parts):
            biases = [torch.zeros(outputs) if p.bias is None else p.bias.float() for p in parts]
            bias = self._to_panels([each[:, None] for each in biases]).flatten().numpy()
        common = bias, inputs, outputs, _native.Activation[activation], len(parts) == 2
        if quantized := [p.weight for p in parts if isinstance(p.weight, QuantizedWeight)]:
            return Packed(self._pack_quantized(quantized, common), outputs, inputs)
        unquantized = [part.weight for part in parts if isinstance(part.weight, Tensor)]
        return Packed(self._pack_unquantized(unquantized, common), outputs, inputs)

    def _task_outputs(self, num_parts: int) -> int:
        """The outputs of the two panels that a task takes."""
        return 4 * self._runtime.lanes // num_parts

    def _to_panels(self, matrices: Sequence[Tensor], extra: int = 0) -> Tensor:
        """Rearranges [outputs, n] matrices as [panels, n + extra, 2, lanes]."""
        lanes = self._runtime.lanes
        padding = -len(matrices[0]) % self._task_outputs(len(matrices))
        padded = [functional.pad(m, (0, extra, 0, padding)) for m in matrices]
        vectors = torch.stack([m.reshape(-1, lanes, m.shape[1]) for m in padded], dim=1)
        return vectors.view(-1, 2, lanes, vectors.shape[-1]).permute(0, 3, 1, 2)

    def _pack_unquantized(self, weights: list[Tensor], common: _Common) -> _native.PackedMatrix:
        outputs, inputs = weights[0].shape
        stored = {weight.dtype for weight in weights}
        dtype = self._numerics.dtype or (stored.pop() if len(stored) == 1 else torch.float32)
        task_outputs = self._task_outputs(len(weights))
        compute_dtype = self._numerics.compute_dtype
        extra_inputs = -inputs % _native.BFLOAT16_DEPTH if compute_dtype == torch.bfloat16 else 0
        row_bytes = (inputs + extra_inputs) * len(weights) * dtype.itemsize
        panels = self._arena.allocate((outputs + -outputs % task_outputs) * row_bytes)
        step = max(1, _CHUNK_BYTES // row_bytes // task_outputs) * task_outputs
        for start in range(0, outputs, step):
            chunk = self._to_panels([each[start : start + step] for each in weights], extra_inputs)
            if compute_dtype == torch.bfloat16:
                chunk = torch.unflatten(chunk, 1, (-1, 2)).movedim(2, -1)
            elif dtype == torch.bfloat16:
                chunk = chunk.transpose(2, 3)
            panels[start * row_bytes :].view(dtype)[: chunk.numel()].view(chunk.shape).copy_(chunk)
        types = DTYPES[dtype], DTYPES[compute_dtype]
        return _native.PackedMatrix(self._runtime, panels.numpy(), *common, *types)

    def _pack_quantized(
        self, weights: list[QuantizedWeight], common: _Common
    ) -> _native.PackedQuantizedMatrix:
        first = weights[0]
        task_outputs = self._task_outputs(len(weights))
        for rows in first.chunks(task_outputs):
            parts = [weight.read(rows) for weight in weights]
            chunk = self._quantized_panels(first.type, parts)
            if rows.start == 0:
                count = cdiv(len(first), task_outputs) * 2
                panels = self._arena.allocate(count * chunk.shape[1]).view(count, -1)
            panels[rows.start // task_outputs * 2 :][: len(chunk)] = chunk
        sample = parts[0]
        return _native.PackedQuantizedMatrix(
            self._runtime,
            panels.flatten().numpy(),
            *common,
            bits=first.type.bits,
            is_float=first.type.is_float8 or first.type.is_float4,
            scale_dtype=DTYPES[sample.scales.dtype],
            group_size=sample.codes.shape[1] // sample.scales.shape[1],
            order=None if first.order is None else first.order.numpy(),
            has_zeros=sample.zeros is not None,
            has_mins=sample.mins is not None,
            has_sub_scales=sample.sub_scales is not None,
            has_sub_mins=sample.sub_mins is not None,
        )

    def _quantized_panels(self, kind: WeightType, parts: list[QuantizedRows]) -> Tensor:
        """Gives the bytes of each panel."""
        _, *scalings = zip(*parts, strict=True)
        fields = [each for each in scalings if each[0] is not None]
        fields.append(tuple(self._words(kind, part.codes) for part in parts))
        panels = [
            self._to_panels(field).flatten(1).contiguous().view(torch.uint8) for field in fields
        ]
        return torch.cat([functional.pad(p, (0, -p.shape[1] % _LINE_BYTES)) for p in panels], dim=1)

    def _words(self, kind: WeightType, codes: Tensor) -> Tensor:
        """Packs codes so that an element is what one lane of a vector loads."""
        planes = bit_planes(kind, codes)
        if kind.is_float8:
            return planes[0]
        if kind.bits == 8:
            word = {2: torch.int16, 4: torch.int32}[self._runtime.byte_depth]
            return planes[0].contiguous().view(word)
        units = [plane.view(len(codes), codes.shape[1] // UNIT, -1) for plane in planes]
        return torch.cat(units, dim=2).flatten(1)
